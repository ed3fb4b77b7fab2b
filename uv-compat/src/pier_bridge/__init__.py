"""Runs the `pier-bridge` binary and speaks its wire. Every rule about a trial lives in the binary."""

from ._assay import AssayClient, Rejected
from ._bridge import Bridge
from ._handle import Teardown, TrialHandle, TrialResult
from ._process import BridgeError, binary, identity
from ._stream import run

__all__ = [
    "AssayClient",
    "Bridge",
    "BridgeError",
    "Rejected",
    "Teardown",
    "TrialHandle",
    "TrialResult",
    "binary",
    "identity",
    "run",
]
