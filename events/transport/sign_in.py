"""Signing in with a user's account, which Redis may have forgotten for a moment, or whose password may have changed.

Redis neither stores nor replicates accounts. So after a restart or a failover it refuses every user, until a scheduler
has made them again. It refuses a revoked password in the same words.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from ..errors import CohortqError
from .urls import parse_url

REFUSAL_PATIENCE_S = 60.0  # For how long a token that has worked is tried again, before it is taken for revoked.


class AccountAway(redis.ConnectionError):
    """Redis refuses an account that is expected back. Like any lost connection, that is waited out."""


class SignIn:
    """Signs each new connection of a link in. `renew` gives the account's present URL, where that can be had."""

    def __init__(self, password: str, renew: Callable[[], str] | None) -> None:
        self._password, self._renew = password, renew
        self._has_worked = False
        self._refused_since: float | None = None

    def __call__(self, connection: Any) -> None:
        connection.password = self._password
        try:
            connection.on_connect()
        except redis.AuthenticationError:
            if self._is_worth_another_try():
                raise AccountAway(
                    "it knows no users until a scheduler leads, or this one's token was revoked"
                ) from None
            raise redis.AuthenticationError(
                "it refuses this token. That was revoked, or no scheduler has led since Redis started. "
                "`cohortq token`, on a machine of the cluster, prints the present one"
            ) from None
        self._has_worked, self._refused_since = True, None

    def _is_worth_another_try(self) -> bool:
        if self._renew:
            with suppress(CohortqError):
                self._password = parse_url(self._renew()).options["password"]
            return True
        self._refused_since = self._refused_since or time.monotonic()
        return self._has_worked and time.monotonic() - self._refused_since < REFUSAL_PATIENCE_S
