"""A tiny model's flags, and real processes of the JAX script."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

from support import command, free_port

SCRIPT = "train_tpu_jax.py"
TINY = dict(preset="smoke", hidden_size=32, intermediate_size=48, num_reasoning_layers=0, max_seq_length=32)
TINY |= dict(val_tokens=300, steps=10)


def words(**flags):
    return [word for name, value in flags.items() for word in (f"--{name}", value)]


def environment(devices=1, **more):
    """The processes share what they compile."""
    cache = {"JAX_COMPILATION_CACHE_DIR": os.environ["TRAINSHEET_CACHE"] + "/xla"}
    return cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_NUM_CPU_DEVICES": str(devices)} | more


@contextmanager
def hosts(folder, count, devices=1, extra=None, script=SCRIPT, **flags):
    """Start the script on `count` hosts over loopback, each in a working folder of its own."""
    address, started = f"127.0.0.1:{free_port()}", []
    try:
        for rank in range(count):
            (home := folder / f"host{rank}").mkdir(exist_ok=True)
            joining = dict(coordinator_address=address, num_processes=count, process_id=rank) if count > 1 else {}
            with (home / "output").open("w") as output:
                arguments = command(script, *words(**flags | joining | (extra or {}).get(rank, {})))
                env = os.environ | environment(devices)
                started.append(subprocess.Popen(arguments, cwd=home, env=env, stdout=output, stderr=output))
            started[-1].output = home / "output"
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()


def finish(processes, status=0):
    """Wait for all, check their statuses and return what each printed."""
    statuses = [process.wait(300) for process in processes]
    outputs = [process.output.read_text() for process in processes]
    assert statuses == [status] * len(processes), "\n".join(text[-3000:] for text in outputs)
    return outputs


def signal_at(processes, text, victim=0, signum=signal.SIGTERM):
    """Signal one process once the first has printed `text`."""
    while text not in processes[0].output.read_text():
        assert processes[0].poll() is None, processes[0].output.read_text()[-3000:]
        time.sleep(0.005)
    processes[victim].send_signal(signum)
