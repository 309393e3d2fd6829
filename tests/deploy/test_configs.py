import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from kvq_plugin.admin import metrics
from kvq_plugin.admin.router import create_router
from kvq_plugin.engines.sglang.launch import _with_model_flag
from kvq_plugin.fit.settings import Settings
from support.deployments import shaped_snapshot

ROOT = Path(__file__).parents[2]
DASHBOARD, ALERTS = ROOT / "configs/grafana/dashboard.json", ROOT / "configs/prometheus/alerts.yml"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def promtool(*arguments, **options):
    run = subprocess.run(["promtool", *arguments], capture_output=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/recipes/*")), ids=lambda path: path.name)
def test_recipes_are_valid(path):
    assert Settings.model_validate_json(path.read_text()).recipe == path.stem.split("-")[0]


@pytest.mark.parametrize("per_layer", [True, False])
@pytest.mark.parametrize("path", [DASHBOARD, ALERTS], ids=lambda path: path.name)
def test_every_metric_that_is_used_is_served(path, per_layer):
    text = metrics.render(shaped_snapshot(), per_layer=per_layer).decode()
    families = text_string_to_metric_families(text)
    served = {sample.name for family in families for sample in family.samples}
    used = set(re.findall(r"kvq_\w+", path.read_text()))
    assert len(used) > 4
    assert used <= served


def test_every_route_that_an_alert_names_answers_under_a_precise_profile():
    async def fetch():
        return shaped_snapshot()

    app = FastAPI()
    app.include_router(create_router(fetch))
    routes = set(re.findall(r"(?:/v1)?/kvq[\w/]*", ALERTS.read_text()))
    assert {TestClient(app).get(route).status_code for route in routes} == {200}


@needs_promtool
def test_alerts_fire_when_they_should():
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


@needs_promtool
def test_prometheus_accepts_the_metrics_the_queries_and_its_configuration(tmp_path):
    promtool("check", "metrics", input=metrics.render(shaped_snapshot()))
    promtool("check", "metrics", input=metrics.render(shaped_snapshot(), per_layer=False))
    for name in ("prometheus", "kubernetes"):
        promtool("check", "config", "--syntax-only", ROOT / f"configs/prometheus/{name}.yml")
    panels = json.loads(DASHBOARD.read_text())["panels"]
    rules = [{"record": f"panel{one['id']}", "expr": one["targets"][0]["expr"]} for one in panels]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "g", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def test_the_sglang_image_listens_on_every_address_and_takes_a_model():
    (line,) = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "docker/sglang.Dockerfile").read_text(), re.M)
    flags = _with_model_flag([*json.loads(line)[4:], "a/b"])
    assert flags == ["--host=0.0.0.0", "--model-path", "a/b"]


def test_the_kubernetes_example_fits_its_schema():
    kubernetes_validate = pytest.importorskip("kubernetes_validate")
    deployment, claim, *services = yaml.safe_load_all(
        (ROOT / "configs/kubernetes/vllm.yaml").read_text()
    )
    for resource in (deployment, claim, *services):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pod = deployment["spec"]["template"]
    assert [one["spec"]["selector"] for one in services] == [pod["metadata"]["labels"]] * 2
    (container,) = pod["spec"]["containers"]
    mounts = {one["mountPath"]: one["name"] for one in container["volumeMounts"]}
    volumes = {one["name"]: one for one in pod["spec"]["volumes"]}
    variables = {one["name"]: one.get("value") for one in container["env"]}
    assert {variables["HOME"], "/tmp"} < mounts.keys()
    store = volumes[mounts[variables["KVQ_PROFILE_DIR"]]]
    assert store["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    container["reedinessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, "1.33", strict=True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_release_workflow_passes_actionlint():
    subprocess.run(["actionlint", ROOT / ".github/workflows/release.yml"], check=True)
