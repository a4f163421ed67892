"""Helpers that create Dynamic Resource Allocation (DRA) objects, with one driver per test namespace."""

from sandbox import manifests

DRA_API_VERSION = "resource.k8s.io/v1"


def create_resource_slice(namespace, create_object, node_name, gpu_count, mig_count=0):
    """Publish devices on `node_name`. The DeviceClass selects the `gpu_count` GPUs, not the MIG devices."""
    driver = f"{namespace.name}.example.com"
    devices = [
        {"name": f"{device_type}-{index}", "attributes": {"type": {"string": device_type}}}
        for device_type, count in (("gpu", gpu_count), ("mig", mig_count))
        for index in range(count)
    ]
    spec = {
        "driver": driver,
        "nodeName": node_name,
        "pool": {"name": node_name, "generation": 1, "resourceSliceCount": 1},
        "devices": devices,
    }
    create_object(manifests.build_object(DRA_API_VERSION, "ResourceSlice", node_name, spec=spec))


def create_device_class(namespace, create_object, **spec):
    """Create a DeviceClass, named after `namespace`, that selects the GPUs of the namespace's driver."""
    driver = f"{namespace.name}.example.com"
    selector = {
        "cel": {"expression": f"device.driver == '{driver}' && device.attributes['{driver}'].type == 'gpu'"}
    }
    create_object(
        manifests.build_object(
            DRA_API_VERSION, "DeviceClass", namespace.name, spec={"selectors": [selector], **spec}
        )
    )


def create_claim_template(namespace, gpu_count):
    """Create a ResourceClaimTemplate for `gpu_count` GPUs, and return the pod spec fields that use it."""
    request = {"name": "gpus", "exactly": {"deviceClassName": namespace.name, "count": gpu_count}}
    namespace.create(
        manifests.build_object(
            DRA_API_VERSION,
            "ResourceClaimTemplate",
            "gpus",
            spec={"spec": {"devices": {"requests": [request]}}},
        )
    )
    return {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]}
