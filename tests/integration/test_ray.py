import os
import subprocess
import sys
from pathlib import Path

import onnx
import pyarrow.parquet as pq

import opserve_kernels as kernels
from tests.onnx_graphs import model_of
from tests.servers import free_port


def test_a_cluster_scores_every_record_once_though_a_worker_is_killed(tmp_path):
    for shard, ids in enumerate([range(100), range(100, 5000), range(5000, 6000)]):
        rows = [{"id": n, "x": [n / 2, 1.0], "late": "yes" if n == 4999 else None} for n in ids]
        records = kernels.encode_examples([{"features": row} for row in rows])
        kernels.write_tfrecord(
            tmp_path / f"data-0000{shard}-of-00003{'.gz' * (shard == 2)}", records
        )
    onnx.save(model_of("(float[N,2] x) => (float[N,2] y)", "y = Neg(x)"), tmp_path / "model.onnx")
    # Without this file, Ray asks the clouds' metadata addresses, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # loopback, with no probe for a route out
    env |= {"RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}"}  # it reports "off" too
    env |= {"AWS_EC2_METADATA_DISABLED": "true"}
    script = Path(__file__).with_name("ray_cluster.py")
    subprocess.run([sys.executable, script], cwd=tmp_path, env=env, check=True, timeout=400)

    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2
    table = pq.read_table(tmp_path / "scores").sort_by("id")
    assert table["id"].to_pylist() == list(range(6000))
    assert table["y"].to_pylist() == [[-n / 2, -1] for n in range(6000)]
    assert table["late"].drop_null().to_pylist() == ["yes"]
