"""Display names for the labels, enumeration values and fault codes in messages."""

from collections.abc import Iterable

from trapd.core.faults import Component, FaultCode
from trapd.core.labels import BUILTIN_TAXONOMY
from trapd.i18n import Translator, gettext_noop

_LABEL_NAMES = {
    "brown": gettext_noop("Brown planthopper"),
    "white_backed": gettext_noop("White-backed planthopper"),
    "small_brown": gettext_noop("Small brown planthopper"),
    "other_planthopper": gettext_noop("Other planthopper"),
    "other_insect": gettext_noop("Other insect"),
    "planthopper": gettext_noop("All planthoppers"),
    "other": gettext_noop("All other insects"),
}
_TERM_NAMES = {
    # Night status
    "running": gettext_noop("running"),
    "complete": gettext_noop("complete"),
    "partial": gettext_noop("partial"),
    "missed": gettext_noop("missed"),
    "unheard": gettext_noop("no data"),
    # Counting method
    "live": gettext_noop("most present at once"),
    "retaining": gettext_noop("new arrivals"),
    # Calibration source
    "bundle": gettext_noop("the model's own tests"),
    "site": gettext_noop("this site's audits"),
    "night": gettext_noop("this night's audit"),
    # Alert severity
    "notice": gettext_noop("Notice"),
    "warning": gettext_noop("Warning"),
    "critical": gettext_noop("Critical"),
    # Clock source
    "network": gettext_noop("time server"),
    "system": gettext_noop("computer's clock"),
    "plc": gettext_noop("PLC's clock"),
    "set": gettext_noop("set by hand"),
    "none": gettext_noop("unknown"),
}
# A fault that is not listed here is described by its component.
_FAULT_DESCRIPTIONS = {
    FaultCode.NOT_RUNNING: gettext_noop("the station was not running"),
    FaultCode.STOPPED: gettext_noop("the station was not running"),
    FaultCode.UNSCHEDULED: gettext_noop("no sweep was scheduled"),
    FaultCode.OBSCURED: gettext_noop("the plate was hidden"),
    FaultCode.RECORDS_LOST: gettext_noop("earlier records were lost"),
    FaultCode.MODEL_CHANGED: gettext_noop("the model changed"),
    FaultCode.RAIN: gettext_noop("rain"),
    FaultCode.LOW_CONTRAST: gettext_noop("the lens was fogged"),
    FaultCode.WRONG_SCALE: gettext_noop("the scale seems wrong"),
    FaultCode.UNFAMILIAR_FRAME: gettext_noop("the model did not recognize the view"),
    FaultCode.MAINTENANCE: gettext_noop("someone stopped the rig"),
    FaultCode.EMERGENCY_STOP: gettext_noop("someone stopped the rig"),
}
_COMPONENT_DESCRIPTIONS: dict[Component | None, str] = {
    Component.RIG: gettext_noop("a rig fault"),
    Component.LAMP: gettext_noop("the lamp was out"),
    Component.CAMERA: gettext_noop("a camera fault"),
    Component.PLATE: gettext_noop("insects lay in piles"),
    Component.PLATE_KIND: gettext_noop("the plate kind seems wrong"),
    Component.FILES: gettext_noop("some image files were not counted"),
    Component.UPLOADS: gettext_noop("images are missing"),
    Component.CLOCK: gettext_noop("the clock was wrong"),
}


def get_label_name(label: str, _: Translator) -> str:
    """Return the display name of a label or a group. One with no name in the language is shown as it is."""
    if label in _LABEL_NAMES:
        return _(_LABEL_NAMES[label])
    info = _.get_taxonomy().get(label) if _.language == "zh" else None
    return info.chinese_name if info and info.chinese_name else label


def get_scientific_name(label: str, _: Translator) -> str | None:
    info = BUILTIN_TAXONOMY.get(label) or _.get_taxonomy().get(label)
    return info.scientific_name if info else None


def get_full_label_name(label: str, _: Translator) -> str:
    """Return the display name, with the scientific name of a label that is not built in."""
    name = get_label_name(label, _)
    scientific_name = None if label in BUILTIN_TAXONOMY else get_scientific_name(label, _)
    return f"{name} ({scientific_name})" if scientific_name else name


def get_term_name(code: str, _: Translator) -> str:
    """Return the display name of an enumeration value. An unknown value is shown as it is."""
    return _(_TERM_NAMES[code]) if code in _TERM_NAMES else code


def describe_fault(code: str, _: Translator) -> str:
    """Return a short reason why a sweep or a night with the fault `code` is incomplete.

    An empty code, or an unknown one from a newer station, is described as a rig fault.
    """
    try:
        fault_code = FaultCode(code)
    except ValueError:
        return _(_COMPONENT_DESCRIPTIONS[Component.RIG])
    return _(_FAULT_DESCRIPTIONS.get(fault_code) or _COMPONENT_DESCRIPTIONS[fault_code.component])


def describe_faults(codes: Iterable[str], _: Translator) -> str:
    """Join the distinct descriptions of `codes`, in order."""
    return _("; ").join(dict.fromkeys(describe_fault(code, _) for code in codes))
