"""The examples that depend on no other project, applied as in the README."""

from pathlib import Path

import pytest

from sandbox.namespace import is_running

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("example", "size"), [("job.yaml", 4), ("named-group.yaml", 3)])
def test_example_runs_as_one_gang(namespace, example, size):
    namespace.add_nodes(1)
    namespace.run_kubectl("apply", "-f", str(EXAMPLES_DIRECTORY / example))
    namespace.wait_for_pods(None, size, is_running)
    (gang,) = namespace.list_gangs()
    assert namespace.wait_for_phase(gang, "Running")["spec"]["minMembers"] == size
    assert gang["metadata"]["name"] in namespace.run_kubectl("get", "gangs").stdout
