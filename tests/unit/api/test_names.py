"""Generated group names."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.reviews import build_hypothesis_settings
from webhook.api import names


@build_hypothesis_settings(100)
@given(st.text(max_size=253), st.uuids())
def test_derived_name_is_valid_and_recognized(name, uid):
    derived = names.derive_name(name, str(uid))
    assert names.is_object_name(derived, 63)
    assert names.is_derived(derived)
