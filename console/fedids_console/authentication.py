"""Request checks: the secret of a link or an account, the Host header, and the Origin of a POST."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatch
from urllib.parse import urlsplit

from flask import abort, g, redirect, request, url_for
from werkzeug import Response

from fedids_console.accounts import find_account
from fedids_detection.times import DAY

_LINK_ADVICE = "Open the link that the console printed. It has a new one at each start."
_ACCOUNT_ADVICE = (
    "Open your account's link, which `fedids accounts --add NAME` prints at the server."
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


@dataclass(frozen=True)
class RequestAuthenticator:
    secret: str | None = field(repr=False)  # None if only accounts can sign in.
    hosts: Collection[str]  # A certificate's wildcards are allowed.
    is_loopback_only: bool
    https_host: str | None = None  # The public host name, if its URL uses TLS, as at a proxy.

    def authenticate(self) -> Response | None:
        if not self._is_allowed_host(request.host):
            abort(403, "The console does not serve this host name; use the link that it printed.")
        if request.endpoint == "static":
            return None
        if request.method not in ("GET", "HEAD"):
            # Every browser sends Origin with a POST, and no page can forge it.
            origin = request.headers.get("Origin")
            if origin not in (f"http://{request.host}", f"https://{request.host}"):
                abort(403, "That came from another site, so nothing was changed.")
        elif self._sign_in(token := request.args.get("token", "")):
            response = redirect(url_for("cases.list_cases"), 303)  # Remove it from the URL.
            host_name = urlsplit(f"//{request.host}").hostname
            max_age = 30 * DAY if g.account else None
            is_secure = request.is_secure or host_name == self.https_host
            response.set_cookie(
                self._cookie_name, token, max_age, secure=is_secure, httponly=True, samesite="Lax"
            )
            return response
        if not self._sign_in(request.cookies.get(self._cookie_name, "")):
            abort(403, _LINK_ADVICE if self.secret else _ACCOUNT_ADVICE)
        g.is_signed_in = True
        return None

    def add_security_headers[R: Response](self, response: R) -> R:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @property
    def _cookie_name(self) -> str:
        """A name for each port, because browsers share cookies between ports."""
        return f"fedids-{hashlib.sha256(request.host.encode()).hexdigest()[:8]}"

    def _sign_in(self, candidate: str) -> bool:
        """Return whether `candidate` is a valid secret, and set `g.account` to its account."""
        g.account = find_account(g.store, candidate) if g.store.is_fleet else None
        is_link = self.secret and hmac.compare_digest(candidate.encode(), self.secret.encode())
        return bool(g.account or is_link)

    def _is_allowed_host(self, header: str) -> bool:
        """Reject DNS rebinding. The port in `header` is ignored, since a tunnel may change it."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if name == "localhost" or any(fnmatch(name, host) for host in self.hosts):
                return True
            return ipaddress.ip_address(name).is_loopback or not self.is_loopback_only
        except ValueError:
            return False
