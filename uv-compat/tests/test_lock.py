"""`requirements.lock` and the identity that stands for it."""

import re

import pier_bridge
import wire
from support import ROOT

LOCK = (ROOT / "uv-compat/requirements.lock").read_text()


def test_identity_is_tied_to_the_lock(engine):
    identity = wire.BridgeIdentity(**pier_bridge.identity())
    locks = {path: (ROOT / path).read_text() for path in ("Cargo.lock", "uv-compat/requirements.lock")}
    assert identity.lock_digest == wire.package_digest(locks)
    assert f"\ndatacurve-pier=={identity.pier_revision} " in LOCK
    release = {"a83fcae82d2a08f0ee0c688f9d137b3566c097f8": "2.4.6"}[identity.mini_swe_agent_revision]
    assert f"\nmini-swe-agent=={release} " in LOCK


def test_the_lock_holds_nothing_but_exact_versions_with_hashes():
    entries = LOCK.replace("\\\n", "").splitlines()
    assert [it for it in entries if not re.fullmatch(r"[\w.-]+==[\w.]+( +--hash=sha256:[0-9a-f]{64})+", it)] == []
    wanted = re.findall(r"^[\w-]+==\S+", (ROOT / "uv-compat/requirements.in").read_text(), re.MULTILINE)
    assert len(wanted) == 2
    assert set(wanted) <= {entry.split()[0] for entry in entries}
