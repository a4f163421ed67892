# Any image with Python 3.15 or later and its venv module.
ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
RUN python3 -m venv /opt/muster

# Both secrets are optional: a pip.conf for a private index, and a CA bundle that it can name
# as `cert = /run/secrets/ca-bundle`. Neither ends up in a layer.
COPY requirements.lock ./
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf --mount=type=secret,id=ca-bundle \
    /opt/muster/bin/pip install --no-cache-dir --no-deps --requirement requirements.lock

# `pip check` fails the build if the lock has fallen behind pyproject.toml.
COPY pyproject.toml README.md ./
COPY webhook webhook
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf --mount=type=secret,id=ca-bundle \
    /opt/muster/bin/pip install --no-cache-dir --no-deps . \
    && /opt/muster/bin/pip check \
    && /opt/muster/bin/pip uninstall --yes pip

FROM ${BASE_IMAGE}
COPY --from=build /opt/muster /opt/muster
ENV PATH=/opt/muster/bin:/usr/local/bin:/usr/bin:/bin
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8443 8080
ENTRYPOINT ["muster"]
CMD ["serve"]
