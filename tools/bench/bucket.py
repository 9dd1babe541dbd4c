"""Reading from a real S3 server that takes 30 ms to answer.

python -m fastssl.tools.bench.bucket PACKED FOLDER [MILLION]

It needs Linux, curl, litdata, s3fs, and `minio` on the PATH (conda-forge has it as minio-server). It starts that on
loopback, with dummy keys and its data in FOLDER, behind a proxy that delays each request. MILLION is a packed set of
many small images, such as `bench.scale` makes, to time the first step on.
"""

import math
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from fastssl.pipelines.store.bucket import Remote
from fastssl.pipelines.store.format import MANIFEST
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.store import RANGES_AT_ONCE, RemoteShard
from fastssl.pipelines.store.upload import upload
from fastssl.tools.bench import bench
from fastssl.tools.bench.reading import TITLES
from fastssl.tools.bench.summary import as_text

DELAY, SECONDS = 0.03, 20
SLOW_LINK = 2.5e9 / 8  # bytes a second, at which the cores are not the limit
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret", "AWS_REGION": "us-east-1"}
REQUEST_STARTS = (b"GET ", b"HEAD ", b"PUT ", b"POST ")


@contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Yields its port. Each folder in its own is a bucket."""
    (folder / "bench").mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MINIO_ROOT_USER": "dummy-key", "MINIO_ROOT_PASSWORD": "dummy-secret", "MINIO_UPDATE": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    with subprocess.Popen(command, env=os.environ | settings | {"MINIO_BROWSER": "off"}) as server:
        try:
            ready = f"http://127.0.0.1:{port}/minio/health/cluster"
            subprocess.run(["curl", "-sf", "--retry", "9", "--retry-all-errors", ready], check=True)
            yield port
        finally:
            server.terminate()


def delaying_proxy(port: int, bytes_a_second: float = math.inf) -> str:
    """Returns its own address."""
    listener, link, free_at = socket.create_server(("127.0.0.1", 0), backlog=256), threading.Lock(), 0.0

    def wait_for_link(size: int) -> None:
        nonlocal free_at
        with link:
            until = free_at = max(free_at, time.monotonic()) + size / bytes_a_second
        if (seconds := until - time.monotonic()) > 0:
            time.sleep(seconds)

    def requests(client: socket.socket, server: socket.socket) -> None:
        with suppress(OSError):
            while data := client.recv(2**16):
                time.sleep(DELAY * data.startswith(REQUEST_STARTS))
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def answers(client: socket.socket, server: socket.socket) -> None:
        """Within the kernel, so that the proxy takes little of the cores that it shares."""
        import fcntl

        out, into = os.pipe()
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 2**20)
        with suppress(OSError):
            while waiting := os.splice(server.fileno(), into, 2**20):
                wait_for_link(waiting)
                while waiting:
                    waiting -= os.splice(out, client.fileno(), waiting)
        os.close(out)
        os.close(into)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for end, pump in zip(ends, (requests, answers)):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def copy_for_litdata(packed: Path, out: Remote) -> None:
    """With litData's own writer, in chunks of the size that it advises."""
    from litdata.streaming import Cache

    data = PackedData(packed)
    with tempfile.TemporaryDirectory() as scratch:
        writer = Cache(scratch, chunk_bytes="64MB")
        for number, sample in enumerate(data.pool.tolist()):
            writer[number] = data.read_one(sample)
        writer.done()
        writer.merge()
        for file in sorted(Path(scratch).iterdir()):
            (out / file.name).write(file)


def compare_clients(url: str, count: int = 3000) -> None:
    """On scattered images, each by its own ranged request."""
    import s3fs

    data, files = PackedData(Remote.at(url)), s3fs.S3FileSystem(config_kwargs={"max_pool_connections": RANGES_AT_ONCE})
    rows = data.index[:: max(1, len(data.index) // count)][["shard", "offset", "size"]].tolist()
    requests = [(data.shards[shard], range(offset, offset + size)) for shard, offset, size in rows]
    clients: dict[str, Callable[[RemoteShard, range], object]] = {
        "obstore": lambda shard, span: shard.source.read(span),
        "fsspec": lambda shard, span: files.cat_file(str(shard), start=span.start, end=span.stop),
    }
    for name, read in clients.items():
        with ThreadPoolExecutor(RANGES_AT_ONCE) as pool:
            start, used = time.perf_counter(), time.process_time()
            list(pool.map(read, *zip(*requests)))
        seconds, used = time.perf_counter() - start, time.process_time() - used
        print(
            f"{name}: {len(rows) / seconds:,.0f} ranges/s, {1e3 * used / len(rows):.2f} CPU ms each, with the proxy's"
        )


def first_step(url: str) -> float:
    """The seconds that a whole run of one step takes, from the command line and with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        words = ["train", "tiny", "--data", url, "--out", f"{scratch}/run", "--steps", "1", "--labels-per-class", "100"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "fastssl", *words], env=os.environ | {"FASTSSL_CACHE": scratch}, check=True
        )
        return time.perf_counter() - start


def main(packed: Path, folder: Path, million: Path | None = None) -> None:
    with minio(folder) as port:
        os.environ.update(KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        root = Remote.at("s3://bench")
        there = root.list()
        for name, source in (("packed", packed), ("million", million)):
            if source and f"{name}/{MANIFEST}" not in there:
                upload(source, root / name)
        if "litdata/index.json" not in there:
            copy_for_litdata(packed, root / "litdata")

        # Or the first part would wait for the server's disk.
        bench("imagenet", f"{root}/packed", parts=["download"], seconds=SECONDS)
        os.environ["AWS_ENDPOINT_URL"] = delaying_proxy(port)
        parts = list(TITLES)
        print(as_text(bench("imagenet", f"{root}/packed", parts=parts, seconds=SECONDS, litdata=f"{root}/litdata")))
        local = bench("imagenet", packed, parts=["warm"], seconds=SECONDS, shuffle_window=8)["parts"]["warm"]
        print(f"From the local disk: {local['images_per_second']:,.0f} images/s")
        compare_clients(f"{root}/packed")
        if million:
            print(f"A run of one step on {million.name} images: {first_step(f'{root}/million'):.1f} s")
        os.environ["AWS_ENDPOINT_URL"] = delaying_proxy(port, SLOW_LINK)
        print(f"At {8 * SLOW_LINK / 1e9:g} Gbit/s:")
        print(as_text(bench("imagenet", f"{root}/packed", parts=["cold", "download"], seconds=SECONDS)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
