"""The API resources that muster uses, other than workloads."""

from webhook.api import devices, gang, provisioning_requests
from webhook.kube.client import Resource

PODS = Resource("v1", "pods")
NODES = Resource("v1", "nodes")
NAMESPACES = Resource("v1", "namespaces")
EVENTS = Resource("v1", "events")
SECRETS = Resource("v1", "secrets")
CONFIG_MAPS = Resource("v1", "configmaps")
RESOURCE_QUOTAS = Resource("v1", "resourcequotas")
PERSISTENT_VOLUME_CLAIMS = Resource("v1", "persistentvolumeclaims")
PERSISTENT_VOLUMES = Resource("v1", "persistentvolumes")
STORAGE_CLASSES = Resource("storage.k8s.io/v1", "storageclasses")
# Kubernetes serves these four from 1.34 on.
DEVICE_CLASSES = Resource(devices.API_VERSION, "deviceclasses")
RESOURCE_SLICES = Resource(devices.API_VERSION, "resourceslices")
RESOURCE_CLAIMS = Resource(devices.API_VERSION, "resourceclaims")
RESOURCE_CLAIM_TEMPLATES = Resource(devices.API_VERSION, "resourceclaimtemplates")
POD_DISRUPTION_BUDGETS = Resource("policy/v1", "poddisruptionbudgets")
POD_TEMPLATES = Resource("v1", "podtemplates")
LEASES = Resource("coordination.k8s.io/v1", "leases")
MUTATING_WEBHOOKS = Resource("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")
VALIDATING_WEBHOOKS = Resource("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations")
GANGS = Resource(gang.API_VERSION, "gangs")
PROVISIONING_REQUESTS = Resource(provisioning_requests.API_VERSION, "provisioningrequests")
