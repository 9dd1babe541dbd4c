"""What we take from a caller's own Accelerator."""

from typing import Any

from accelerate import Accelerator

from fastssl.errors import UserError

PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}


def machine_settings(accelerator: Accelerator | None) -> dict[str, Any]:
    """Its device and its precision. Its ranks are the process's, so those need no setting."""
    if accelerator is None:
        return {}
    if not isinstance(accelerator, Accelerator):
        raise UserError("'accelerator' is not a setting. In Python, it takes an accelerate.Accelerator.")
    if accelerator.mixed_precision not in PRECISIONS:
        raise UserError(f"The accelerator's precision is {accelerator.mixed_precision}. Use no, bf16 or fp16.")
    return {"device": accelerator.device.type, "precision": PRECISIONS[accelerator.mixed_precision]}
