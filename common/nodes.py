"""The flags of a run over loosely joined nodes (DiLoCo, Branch-Train-Merge), and which node this is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.console import UserError, warn
from common.files import read_json
from common.flags import RunFlags


def node_name(rank: int) -> str:
    return f"node_{rank:04d}"


def bucket_url(bucket: str, run_name: str) -> str:
    return f"s3://{bucket.removeprefix('s3://').strip('/')}/{run_name.strip('/')}"


@dataclass(kw_only=True)
class NodeFlags(RunFlags):
    # -- Islands: DiLoCo and Branch-Train-Merge
    num_nodes: int = 1
    """Islands or branches. Each is one process or one torchrun; batch and length are those of one."""
    node_rank: int = 0
    """Which of them this is, from 0."""
    master_ip: str | None = None
    """Turns DiLoCo on: the address of node 0, the same on all nodes."""
    gloo_port: int = 23456
    """DiLoCo: the port at which node 0 listens."""
    island_timeout: float = 300.0
    """DiLoCo: save and stop when an island has been silent, or has made no progress, for this many seconds."""
    join_timeout: float = 3600.0
    """DiLoCo: seconds to wait for the other islands to start."""
    own_data: bool = False
    """DiLoCo: each island has a --data of its own and reads all of it, in place of its slice of the same data."""
    btm: bool = False
    """Branch-Train-Merge: the nodes never talk; tools/merge.py averages their weights afterwards."""
    s3_bucket: str | None = None
    """Short for --remote s3://BUCKET/RUN_NAME/node_0000, with this node's rank."""
    run_name: str = "gpu_gpt2"
    """The run's folder in --s3_bucket."""

    def check_node_flags(self) -> None:
        """Also points --remote at this node's own folder."""
        self.require("num_nodes", lambda n: 1 <= n <= 9999, "from 1 to 9999")
        self.require("node_rank", lambda k: 0 <= k < self.num_nodes, f"from 0 to --num_nodes - 1, {self.num_nodes - 1}")
        self.require("gloo_port", lambda n: 0 < n < 65536, "from 1 to 65535")
        self.require("island_timeout join_timeout", lambda s: 1 <= s <= 1e6, "from 1 to 1,000,000 seconds")
        self.require("master_ip s3_bucket run_name", lambda text: bool(text.strip("/ ")), "more than an empty text")
        if self.btm and self.master_ip:
            raise UserError("--master_ip (DiLoCo) and --btm (Branch-Train-Merge) contradict each other; keep one")
        if self.num_nodes > 1 and not (self.btm or self.master_ip):
            raise UserError(
                f"--num_nodes {self.num_nodes} needs --master_ip (DiLoCo) or --btm; for one data-parallel run over "
                "several machines, leave it out and give torchrun --nnodes"
            )
        if not self.master_ip:
            self.idle("gloo_port island_timeout join_timeout own_data", "without --master_ip")
        elif self.num_nodes == 1:
            self.idle("gloo_port island_timeout join_timeout own_data", "with one island")
        if (self.btm or self.master_ip) and self.out_dir:
            path = Path(self.out_dir).expanduser() / "config.json"
            identity = read_json(path).get("identity") if path.exists() else None
            if isinstance(identity, dict) and "the method" not in identity:  # from before there were other methods
                raise UserError(f"{self.out_dir} holds a plain run; pass it as --init_from, with another --out_dir")
        root = self.remote
        if self.s3_bucket:
            root = bucket_url(self.s3_bucket, self.run_name)
            if self.remote not in (None, root, f"{root}/{node_name(self.node_rank)}"):
                raise UserError("--s3_bucket and --remote both say where to mirror the run; keep one")
        else:
            self.idle("run_name", "without --s3_bucket")
        if root and (self.s3_bucket or self.master_ip or self.btm):
            own = f"/{node_name(self.node_rank)}"
            self.remote = root.rstrip("/").removesuffix(own) + own
        if self.num_nodes > 1 and self.master_ip and not (self.out_dir or self.remote):
            warn("without --out_dir or --remote, the same command again starts a new run rather than resuming this one")

    def node_identity(self) -> dict[str, Any]:
        """What a resume must find unchanged."""
        method = "DiLoCo" if self.master_ip else "Branch-Train-Merge" if self.btm else "plain"
        identity = {"the method": method, "--num_nodes": self.num_nodes, "--node_rank": self.node_rank}
        return identity | ({"--own_data": self.own_data} if self.master_ip else {})
