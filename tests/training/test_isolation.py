import subprocess
import sys


def test_importing_kvq_loads_no_training_code():
    code = "import sys, kvq_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "kvq_plugin.ops.cache.op" in loaded
    assert "kvq_plugin.training" not in loaded
