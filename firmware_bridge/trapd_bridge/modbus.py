"""The Modbus function and exception codes of a Delta PLC, and the error for a failed request."""

from enum import IntEnum

from trapd_bridge.errors import RigError

# Set in the function code of an exception response.
EXCEPTION_BIT = 0x80
# The most registers that every DVP model accepts in one request.
MAX_REGISTER_COUNT = 16
_MAX_QUOTED_BYTES = 16


class FunctionCode(IntEnum):
    READ_COILS = 1
    READ_DISCRETE_INPUTS = 2
    READ_HOLDING_REGISTERS = 3
    WRITE_COIL = 5
    WRITE_REGISTER = 6
    WRITE_COILS = 15
    WRITE_REGISTERS = 16


class ExceptionCode(IntEnum):
    """The exception codes of a Delta PLC. Its use of 7 differs from the Modbus standard."""

    ILLEGAL_FUNCTION = 1
    ILLEGAL_ADDRESS = 2
    ILLEGAL_VALUE = 3
    CORRUPT_REQUEST = 7


_EXCEPTION_NAMES = {code.value: code.name.lower().replace("_", " ") for code in ExceptionCode}


class ModbusError(RigError):
    """One request failed. A retry may succeed."""

    def __init__(self, cause: str, action: str) -> None:
        super().__init__("plc_link", cause, action)


class NoResponseError(ModbusError):
    """Nothing arrived before the timeout, apart from any echo of the request."""

    def __init__(self, address: str, action: str) -> None:
        super().__init__(f"The PLC at {address} does not respond.", action)


class InvalidResponseError(ModbusError):
    """Bytes arrived, but no valid response to the request was among them."""

    def __init__(self, address: str, received: bytes, action: str) -> None:
        excerpt = received[:_MAX_QUOTED_BYTES].hex(" ")
        super().__init__(
            f"Only corrupt or unexpected data arrives from the PLC at {address}, starting with {excerpt}.",
            action,
        )


class RejectedRequestError(ModbusError):
    """The PLC sent an exception response."""

    def __init__(self, exception_code: int) -> None:
        exception_name = _EXCEPTION_NAMES.get(exception_code, "unknown")
        super().__init__(
            f"The PLC rejected a request with Modbus exception {exception_code} ({exception_name}).",
            "Check the cable, and [wiring].",
        )
