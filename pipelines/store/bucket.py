"""Objects in a bucket, on a web server or on the Hugging Face hub."""

import itertools
import math
import posixpath
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from fastssl.errors import UserError, unknown
from fastssl.runtime.files import number_in
from fastssl.runtime.signals import STOPPING
from fastssl.runtime.urls import shown

CLOUDS, WEB = ("s3", "gs", "az"), ("https", "http")
SCHEMES = (*CLOUDS, *WEB, "hf")
OUTAGE_VARIABLE, DEFAULT_OUTAGE_SECONDS = "FASTSSL_OUTAGE_SECONDS", 300
STALL_SHARE = 1 / 30  # of that: a request that is silent for so long is made again
FIRST_CONTACT_SECONDS = 3  # a server that has never answered is more likely mistyped than down
PASSING = (408, 425, 429)  # statuses under 500 that are worth another try
NEVER = threading.Event()
KEY_ADVICE = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set AWS_SKIP_SIGNATURE=true for a public bucket.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or set GOOGLE_SKIP_SIGNATURE=true for a public bucket.",
    "az": "Check AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY.",
    "hf": "Set HF_TOKEN, and accept the data set's terms on its page.",
}


class Missing(UserError):
    """The bucket is there, and the object is not."""


class Listed(NamedTuple):
    size: int
    version: str  # changes with the content


class Bucket:
    """One client. Its messages are our own, since the library's quote the whole URL with its secrets."""

    def __init__(self, root: str, query: str = "") -> None:
        self.name, self.scheme = shown(root), root.partition(":")[0]
        self._address = f"{root}?{query}" if query else root
        self._has_answered = False
        self._down_since = math.inf  # so that requests which queue do not each wait out the same outage

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "reader"}

    @cached_property
    def reader(self) -> Any:
        return self.client(read_timeout=timedelta(seconds=max(0.2, STALL_SHARE * outage_seconds())))

    def client(self, **options: Any) -> Any:
        from obstore import store

        options |= {"allow_http": True, "timeout": timedelta(hours=1)}
        retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=FIRST_CONTACT_SECONDS)}
        address = self._address
        if self.scheme == "hf":
            from huggingface_hub import get_token, hf_hub_url

            address = hf_hub_url(filename="", **self.repository)
            options["default_headers"] = {"authorization": f"Bearer {token}"} if (token := get_token()) else {}
        # By its URL alone, obstore would take some web addresses for buckets, and sign requests to them.
        make: Any = store.from_url if self.scheme in CLOUDS else store.HTTPStore
        return make(address, client_options=options, retry_config=retries)

    @property
    def repository(self) -> dict[str, Any]:
        path, _, revision = self.name.removeprefix("hf://").partition("@")
        kind = "dataset" if path.startswith("datasets/") else "model"
        return {"repo_id": path.removeprefix("datasets/"), "repo_type": kind, "revision": unquote(revision) or None}

    def patiently[T](self, request: Callable[[], T], doing: str, abandoned: threading.Event = NEVER) -> T:
        """obstore retries a request a few times. This waits out a longer outage."""
        from obstore.exceptions import BaseError

        started = time.monotonic()
        for attempt in itertools.count():
            try:
                answer = request()
            except (BaseError, OSError, ValueError) as error:
                fault = str(error)  # raised outside this block, so that no traceback holds the error
            else:
                self._has_answered, self._down_since = True, math.inf
                return answer
            cause = self._refuse_if_final(fault, doing)
            self._down_since = min(self._down_since, time.monotonic())
            waited = time.monotonic() - min(started, self._down_since)
            is_over = attempt >= 2 and waited > (outage_seconds() if self._has_answered else FIRST_CONTACT_SECONDS)
            if is_over or abandoned.wait(min(0.05 * 2**attempt, 1)) or STOPPING.is_set():
                break
        advice = f"{OUTAGE_VARIABLE} sets how long to wait." if self._has_answered else "Check the address."
        raise UserError(f"Cannot {doing}: {cause}, for {waited:.0f} s. {advice}")

    def _refuse_if_final(self, fault: str, doing: str) -> str:
        """Returns the cause of a fault that may pass."""
        advice = KEY_ADVICE.get(
            self.scheme, "If the URL is signed, give it whole, with a signature that is still valid."
        )
        if not self._has_answered and re.search("api/token|computeMetadata|metadata/identity|token request", fault):
            raise UserError(f"Cannot {doing}: no credentials were found. {advice}")
        if "Account must be specified" in fault or "credential" in fault.partition("http")[0].lower():
            raise UserError(f"Cannot {doing}: the credentials are incomplete. {advice}")
        if "redirect without LOCATION" in fault:
            raise UserError(f"Cannot {doing}: the bucket is in another region. Set AWS_REGION.")
        if "Range request not supported" in fault:
            raise UserError(f"Cannot {doing}: the server does not answer requests for a range of bytes.")
        if not (found := re.search(r"status code: (\d{3})", fault)):
            return "the server is silent, or breaks off"
        status, code = int(found[1]), re.search(r"<Code>(\w+)</Code>", fault)
        answer = f"the server answers {status}" + (f" {code[1]}" if code else "")
        if status >= 500 or status in PASSING or "RequestTimeout" in answer:
            return answer
        if status == 404 and answer.endswith(("NoSuchBucket", "ContainerNotFound")):
            raise UserError(f"Cannot {doing}: there is no bucket {self.name}.")
        if status == 404:
            raise Missing(f"Cannot {doing}: it is missing.")
        if status in (401, 403):
            raise UserError(f"Cannot {doing}: access is refused ({answer}). {advice}")
        raise UserError(f"Cannot {doing}: {answer}{', as for an object that has changed' * (status == 416)}.")


@dataclass(frozen=True)
class Remote:
    """An object, or a prefix. As text, it is a URL with no secret."""

    bucket: Bucket
    key: str

    @classmethod
    def at(cls, url: str) -> "Remote":
        scheme, _, rest = url.partition("://")
        if (scheme := scheme.lower()) not in SCHEMES:
            raise unknown("kind of URL", f"{scheme}://", (f"{known}://" for known in SCHEMES))
        path, _, query = rest.partition("#")[0].partition("?")
        depth = 1 if scheme != "hf" else 3 if path.startswith("datasets/") else 2
        parts = [part for part in path.split("/") if part]
        root, key = "/".join(parts[:depth]), "/".join(parts[depth:])
        if scheme in WEB:
            return cls(Bucket(f"{scheme}://{root}", query), unquote(key))
        if query or len(parts) < depth or (scheme in CLOUDS and not re.fullmatch(r"[\w.-]+", root)):
            form = "hf://datasets/OWNER/NAME/PATH" if scheme == "hf" else f"{scheme}://BUCKET/PATH"
            raise UserError(f"Write {shown(url)} as {form}. Credentials come from the environment.")
        return cls(Bucket(f"{scheme}://{root}"), key)

    def __str__(self) -> str:
        key = quote(self.key, safe="/{},*") if self.bucket.scheme in WEB else self.key
        return f"{self.bucket.name}/{key}".rstrip("/")

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, key=posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    def read(
        self,
        span: range | None = None,
        size: int | None = None,
        abandoned: threading.Event = NEVER,
        most: float = math.inf,
    ) -> Any:
        """A buffer. `size` is the whole object's, as it was when it was indexed, and `most` is a limit on that."""
        options = {"range": (span.start, span.stop)} if span is not None and len(span) != size else {}

        def request() -> Any:
            answer = self.bucket.reader.get(self.key, options=options)
            if size is not None and answer.meta["size"] != size:
                raise self.changed()
            if answer.meta["size"] > most:
                raise UserError(f"{self} is over the limit of {most:,} bytes.")
            return answer.bytes()

        return self.bucket.patiently(request, f"read {self}", abandoned)

    def changed(self) -> UserError:
        return UserError(f"{self} has changed since it was indexed, or is damaged. Restore it, or pack again.")

    def describe(self) -> Listed:
        """By its first byte, since a URL that is signed for GET refuses HEAD."""
        answer = self.bucket.patiently(
            lambda: self.bucket.reader.get(self.key, options={"range": (0, 1)}), f"read {self}"
        )
        return _listed(answer.meta)

    def exists(self) -> bool:
        try:
            self.describe()
        except Missing:
            return False
        return True

    def list(self) -> dict[str, Listed]:
        """Every object under this prefix, by the rest of its key."""
        if self.bucket.scheme in WEB:
            raise UserError(f"No packed data at {self}. Give other shards on a web server as NAME-{{000..099}}.tar.")
        if self.bucket.scheme == "hf":
            found = self._list_on_hub()
        else:
            listing = self.bucket.patiently(lambda: self.bucket.reader.list(self.key).collect(), f"list {self}")
            found = {one["path"]: _listed(one) for one in listing}
        return {key.removeprefix(self.key).lstrip("/"): found[key] for key in sorted(found)}

    def _list_on_hub(self) -> dict[str, Listed]:
        from huggingface_hub import HfApi, RepoFile

        try:
            tree = list(HfApi().list_repo_tree(path_in_repo=self.key, recursive=True, **self.bucket.repository))
        except Exception as error:  # the hub's client raises many kinds
            fault = type(error).__name__
        else:
            return {one.path: Listed(one.size, one.blob_id) for one in tree if isinstance(one, RepoFile)}
        raise UserError(f"Cannot list {self} ({fault}). Check its name. {KEY_ADVICE['hf']}")

    def write(self, content: Path | bytes) -> None:
        self.bucket.patiently(lambda: self.bucket.client().put(self.key, content), f"write {self}")

    def delete(self) -> None:
        self.bucket.patiently(lambda: self.bucket.reader.delete(self.key), f"delete {self}")


def outage_seconds() -> float:
    return number_in(OUTAGE_VARIABLE, DEFAULT_OUTAGE_SECONDS, "seconds")


def _listed(facts: dict[str, Any]) -> Listed:
    return Listed(facts["size"], facts["e_tag"] or str(facts["last_modified"]))
