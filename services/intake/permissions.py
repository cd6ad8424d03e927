"""Who may ask for what. On a personal cluster everyone is an admin, and so has every right."""

from typing import Literal, NamedTuple, assert_never

from ...events import requests
from ...events.errors import Refused
from ...events.users import ROOT, check_user_name, owner_of_sender
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Workload


class Right(NamedTuple):
    """Who may make a request, beside the admins. Its *owner* is that of the job, group, client or token it names."""

    holder: Literal["owner", "admin"]
    action: str  # Completes "Only … can".


# A request that has no entry is refused. `queue_rules.py` has what a queue adds to these.
RIGHTS: dict[type[requests.Request], Right] = {
    requests.Submit: Right("owner", "run work in it"),  # Anyone may submit outside a group.
    requests.Cancel: Right("owner", "cancel it"),
    requests.Update: Right("owner", "change it"),
    requests.Requeue: Right("owner", "requeue it"),
    requests.SendSignal: Right("owner", "signal it"),
    requests.FinishExternal: Right("owner", "report its end"),
    requests.RenewGrant: Right("owner", "renew its grant"),
    requests.AwaitActor: Right("owner", "lend to its calls"),
    requests.Leave: Right("owner", "end its work"),
    requests.RevokeToken: Right("owner", "revoke it"),
    requests.ApplyQuotas: Right("admin", "change quotas"),
    requests.DeleteQuotas: Right("admin", "change quotas"),
    requests.ChangeCapacity: Right("admin", "change a node"),
    requests.Cordon: Right("admin", "take a node out of service"),
    requests.Uncordon: Right("admin", "put a node back in service"),
    requests.IdentifyUser: Right("admin", "make an account or set its groups"),
}

_Forcible = requests.Cancel | requests.Update | requests.Requeue | requests.SendSignal


def settle_sender(cluster: Cluster, request: requests.Request, account: str | None) -> bool:
    """Set a request's `user` to who really sent it, and return whether that is an admin.

    Only the admin account is believed when it names a user, and it keeps its own rights when it does.
    """
    if account is not None:
        if request.user != account:  # Setting a field of a model is slow.
            request.user = account
        return cluster.is_admin(account)
    if cluster.shared:
        if request.user is None and isinstance(request, _Forcible):
            request.force = True  # As on a personal cluster, a request that names no user may be about anyone's job.
        request.user = check_user_name(request.user or ROOT)
    return True


def check_right(cluster: Cluster, request: requests.Request, is_admin: bool) -> None:
    """Refuse a request that its sender may not make, and name the right that they lack."""
    if (right := RIGHTS.get(type(request))) is None:
        raise Refused(f"Nobody has the right to ask for {type(request).__name__}, as the table of rights lacks it.")
    if is_admin:
        return
    match right.holder:
        case "admin":
            raise Refused(f"Only an admin can {right.action}, and {request.user} is not one. {ask_an_admin(cluster)}")
        case "owner":
            if (owned := _owned_thing(cluster, request)) and owned.owner != request.user:
                whose = f"belongs to {owned.owner}" if owned.owner else f"doesn't belong to {request.user}"
                raise Refused(f"{owned.label} {whose}. Only its owner or an admin can {right.action}.")
        case _:
            assert_never(right.holder)


def ask_an_admin(cluster: Cluster) -> str:
    return f"Ask {' or '.join(dict.fromkeys([*cluster.quotas.admins[:3], ROOT]))}."


class _Owned(NamedTuple):
    label: str
    owner: str | None


def _owned_thing(cluster: Cluster, request: requests.Request) -> _Owned | None:
    """What a request would act on. None if that is nothing, or a workload that has ended, which nobody can change."""
    match request:
        case requests.Submit():
            workload_id = request.group and cluster.resolve(request.group, request.user)
        case requests.JobRequest():
            workload_id, _ = cluster.known_task(request.workload, request.user)
        case requests.Leave():
            return _Owned(f"The client {request.client}", owner_of_sender(request.client))
        case requests.RevokeToken():
            return _Owned("That token", request.name)
        case _:
            raise Refused(f"A {type(request).__name__} has no owner.")
    workload = cluster.workloads.get(workload_id) if workload_id else None
    return _Owned(workload.label, workload.user) if workload else None


def check_own_client(request: requests.Submit) -> None:
    """Refuse work that names another user's client, as that one would get its news and results."""
    if request.client and owner_of_sender(request.client) != request.user:
        raise Refused(f"client: only its owner can submit for a client, and {request.user}'s end in @{request.user}.")


def check_forced(workload: Workload, request: _Forcible, action: str) -> None:
    """Keep an admin from doing to another user's job, by a slip, what can't be undone."""
    if request.user and workload.user and request.user != workload.user and not request.force:
        raise Refused(f"{workload.label} belongs to {workload.user}. Use --force to {action}.")
