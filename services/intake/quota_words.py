"""What has changed in a quota object, in the words and units that people write it in, and not as it is stored."""

from collections.abc import Iterator
from typing import cast

from ...events.quota_specs import DEFAULT_FLAVOR, FlavorSpec, QueueSpec, Taint, Toleration
from ...events.values.amounts import format_amount
from ...events.values.durations import format_duration

# For each stored key whose own words would say too little. Any other is shown with spaces, and without its unit.
_WORDS = {
    "parent": "cohort",
    "stop": "stop policy",
    "within_queue": "preemption within the queue",
    "borrow_within_cohort": "preemption in order to borrow",
    "max_priority_threshold": "highest priority to preempt in order to borrow",
    "when_can_borrow": "if a flavor needs borrowing",
    "when_can_preempt": "if a flavor needs preemption",
    "preemption_over_borrowing": "preemption before borrowing",
    "min_run_s": "min run time",
}


def differences_between(old_spec: object, new_spec: object) -> Iterator[str]:
    """Each setting that differs, such as `default time 1d → none`."""
    before, after = _settings(old_spec), _settings(new_spec)
    for name in before | after:
        if (old := before.get(name, "none")) != (new := after.get(name, "none")):
            yield f"{name} {old} → {new}"


def _settings(spec: object) -> dict[str, str]:
    if not isinstance(spec, dict):
        return {"value": str(spec)}  # That of a priority class.
    if "taints" in spec:
        return _flavor_settings(cast(FlavorSpec, spec))
    plain = {key: value for key, value in spec.items() if key not in ("quotas", "groups", "open", "weight", "per_user")}
    settings = {_WORDS.get(key, key.removesuffix("_s").replace("_", " ")): _text(key, plain[key]) for key in plain}
    return settings | _quota_settings(cast(QueueSpec, spec))  # A cohort or a local queue has some of a queue's keys.


def _text(key: str, value: object) -> str:
    match value:
        case bool():
            return "on" if value else "off"
        case int() | float() if key.endswith("_s"):
            return format_duration(value, exact=True)
        case list():
            return ", ".join(value) or "none"
    return "none" if value in (None, "None") else str(value)


def _flavor_settings(spec: FlavorSpec) -> dict[str, str]:
    return {
        "node labels": _text("", [f"{key}={value}" for key, value in sorted(spec["labels"].items())]),
        "taints": _text("", list(map(_taint_text, spec["taints"]))),
        "tolerations": _text("", list(map(_taint_text, spec["tolerations"]))),
    }


def _taint_text(taint: Taint | Toleration) -> str:
    value = "" if taint["value"] is None else f"={taint['value']}"
    return f"{taint['key'] or 'any'}{value}:{taint['effect']}".removesuffix(":")


def _quota_settings(spec: QueueSpec) -> dict[str, str]:
    settings = {"weight": f"{spec['weight'] / 1000:g}"} if "weight" in spec else {}
    for resource, most in spec.get("per_user", {}).items():
        settings[f"{resource} per user"] = format_amount(resource, most)
    for group in spec.get("groups", ()):
        if group["flavors"] != [DEFAULT_FLAVOR]:
            settings[f"flavors of {' and '.join(group['resources'])}"] = " then ".join(group["flavors"])
    for entry in spec.get("quotas", ()):
        where = "" if entry["flavor"] == DEFAULT_FLAVOR else f" in {entry['flavor']}"
        amounts = {
            "quota": entry["nominal"],
            "borrowing limit": entry.get("borrow"),
            "lending limit": entry.get("lend"),
        }
        for words, amount in amounts.items():
            if amount is not None:
                settings[f"{entry['resource']} {words}{where}"] = format_amount(entry["resource"], amount)
    if "open" in spec:
        settings["unlisted resources"] = "allowed" if spec["open"] else "refused"
        settings["users"] = f"[{', '.join(spec['users'])}]" if "users" in spec else "everyone"
    return settings
