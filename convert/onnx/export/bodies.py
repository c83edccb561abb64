"""Tells whether an export's local functions are ours: today's, or those that a release wrote."""

import hashlib

from onnx import FunctionProto, ModelProto

from . import functions
from .emitter import DOMAIN, define

# Users' files outlive any change to functions.py. Each release adds the digests of the bodies that are new in it.
RELEASED = {
    "65ec539b766b80f09b838edd8ed19223945e27132866f5aa4baaf3c4b9883258": "Attend of 0.1.0",
    "7c5cf0462d8314ddf8dde5720f4c0aa02fc15fb26973ad6aca8caa19b99d1436": "Embed of 0.1.0",
    "ee9a65995c24dbfcf83d0d5c27aa27189fdc59c9a264602d0cc0e22b0f65ed48": "Gate of 0.1.0",
    "d59f743232812a61542c4095090a57af6bb1091d7cb073e7b9113f74a2d33058": "HeadNorm of 0.1.0",
    "a3af5ebea07c77bf3d0ce980325fa8a8f559928287068add61a75680e8194472": "Heads of 0.1.0",
    "4caa198575121af01327af014cbe78fdbcea33f4a3c39399fc9356f5ea911f82": "Product of 0.1.0",
    "d3c3c44c60f52d50d72d33db938d44d17883d9fe395101de1eda7d0dc95bc2dc": "Quantise of 0.1.0",
    "359e8f100765fa3ba84c2fab607fbc249de5bb1a6b6d83230570e6517491ecb3": "RMSNorm of 0.1.0",
    "2dfb2f1f7e0869fc9a367c2bf79932e1367e37746bb1e8fe733262c76e9dca4b": "Rescale of 0.1.0",
    "774fe8645186bf301756553f0fce4059dd83a72c9240be55681eb1ab209e6046": "Residual of 0.1.0",
    "e02f7dd2d4fd611cca0a988a1c89af7ad976ca1c8ea60f818b392505616929a5": "Rotary of 0.1.0",
    "6c2eb5d2cc1fd9bcf083dc67bf59226b15b3371859551e2b9e053aeb4e95cf6f": "Rotate of 0.1.0",
}


def _is_ours(function: FunctionProto) -> bool:
    """The digest covers its name too, so one released body cannot stand in for another."""
    if hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest() in RELEASED:
        return True
    today = getattr(functions, function.name, None)
    is_operation = function.name[:1].isupper() and getattr(today, "__module__", None) == functions.__name__
    return today is not None and is_operation and function == define(today)


def foreign_function(model: ModelProto) -> str | None:
    """What is wrong with the functions of our domain, if the kernels would not compute what the file says."""
    defined = set()
    for function in (function for function in model.functions if function.domain == DOMAIN):
        if function.name in defined or not _is_ours(function):
            return (
                f"its function {DOMAIN}.{function.name} is not the one that this samebits, or an earlier one, exports"
            )
        defined.add(function.name)
    absent = (x.op_type for x in model.graph.node if x.domain == DOMAIN and (x.op_type not in defined or x.overload))
    return next((f"its function {DOMAIN}.{name} is missing" for name in absent), None)
