"""The Kubernetes objects that `helm template` renders from various values."""

import json
import re

import pytest

from support.charts import CHART, container, example_values, helm, of_kind, render
from support.costly_inputs import ROWS
from triptych.core.settings import DECLARATIONS, flag

SETTINGS_THAT_THE_CHART_SETS = {
    "api_key",
    "decoder_address",
    "drain_timeout",
    "encoder_address",
    "grpc_health_port",
    "grpc_port",
    "health_port",
    "host",
    "metrics_from",
    "metrics_port",
    "port",
    "served_model_name",
    "shared_cores_file",
    "ssl_certfile",
    "ssl_keyfile",
    "tokenizer_address",
    "tokenizer_ca_file",
    "uds",
}


def selected_deployments(objects, selector):
    """Returns the names of the Deployments whose pods have all the labels in `selector`."""
    names = []
    for name, deployment in of_kind(objects, "Deployment").items():
        if selector.items() <= deployment["spec"]["template"]["metadata"]["labels"].items():
            names.append(name)
    return names


def environment(deployment):
    """Returns a Deployment's environment variables. One that comes from a Secret has the value None."""
    return {variable["name"]: variable.get("value") for variable in container(deployment)["env"]}


def test_lint():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)


def test_schema_lists_every_setting_that_the_chart_does_not_set_itself():
    schema = json.loads((CHART / "values.schema.json").read_text())
    user_settings = DECLARATIONS.keys() - SETTINGS_THAT_THE_CHART_SETS
    expected = {flag(name).removeprefix("--") for name in user_settings}
    assert set(schema["definitions"]["settings"]["propertyNames"]["enum"]) == expected


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"decoder": {"replica": 2}}, "replica"),
        ({"settings": {"max-model-length": 5}}, "max-model-length"),
        ({"models": [{"name": "Big_One", "model": "a"}]}, "Big_One"),
        ({"models": [{"name": "a", "model": "a"}] * 2}, "two models"),
        ({"models": [{"name": "a", "model": "x"}, {"name": "b", "model": "x"}]}, "served as x"),
        ({"settings": {"revision": 12345e7}}, "revision"),
        ({"settings": {"encoder-replicas": 3}}, "set encoder.replicas"),
        ({"modelCache": {"readOnly": True}}, "existingClaim"),
    ],
)
def test_invalid_value_is_named(values, problem):
    with pytest.raises(ValueError, match=problem):
        render(values)


def test_every_service_selects_one_deployment_and_the_longest_names_are_valid():
    values = example_values("gpu")
    values["models"].append({"name": "n" * 24, "model": "a"})
    objects = render(values, release="1" * 53)
    for name, service in of_kind(objects, "Service").items():
        assert re.fullmatch("[a-z][a-z0-9-]{,62}", name)
        assert len(selected_deployments(objects, service["spec"]["selector"])) == 1


def test_network_policies_let_only_a_models_own_tokenizers_call_its_stages():
    objects = render(example_values("cpu"))
    callers = {}
    for policy in of_kind(objects, "NetworkPolicy").values():
        [target] = selected_deployments(objects, policy["spec"]["podSelector"]["matchLabels"])
        grpc_rule, metrics_rule = policy["spec"]["ingress"]
        assert grpc_rule["ports"] == [{"port": 50051}]
        assert metrics_rule["ports"] == [{"port": 9090}]
        callers[target] = selected_deployments(objects, grpc_rule["from"][0]["podSelector"]["matchLabels"])
    assert callers == {
        "triptych-vision-encoder": ["triptych-vision-tokenizer"],
        "triptych-vision-decoder": ["triptych-vision-tokenizer"],
        "triptych-speech-encoder": ["triptych-speech-tokenizer"],
        "triptych-speech-decoder": ["triptych-speech-tokenizer"],
    }


def test_an_encoder_only_model_has_no_decoder():
    deployments = of_kind(
        render({"models": [{"name": "a", "model": "a", "encoderOnly": True}]}), "Deployment"
    )
    assert sorted(deployments) == ["triptych-a-encoder", "triptych-a-tokenizer", "triptych-gateway"]
    assert "decoder" not in " ".join(container(deployments["triptych-a-tokenizer"])["args"])


def test_model_values_override_stage_values_which_override_global_values():
    values = {
        "workload": {"replicas": 2, "nodeSelector": {"pool": "a"}},
        "decoder": {"replicas": 3},
        "settings": {
            "enable-prefix-caching": True,
            "max-image-pixels": 64_000_000,
            "allowed-media-domains": ["a", "b"],
        },
        "models": [
            {
                "name": "a",
                "model": "a",
                "textOnly": True,
                "decoder": {"replicas": 0, "extraArgs": ["--threads", 2]},
                "settings": {"enable-prefix-caching": False},
            },
            {"name": "b", "model": "b", "textOnly": True},
        ],
    }
    deployments = of_kind(render(values), "Deployment")
    assert {name: deployment["spec"]["replicas"] for name, deployment in deployments.items()} == {
        "triptych-a-decoder": 0,
        "triptych-a-tokenizer": 2,
        "triptych-b-decoder": 3,
        "triptych-b-tokenizer": 2,
        "triptych-gateway": 2,
    }
    decoder = deployments["triptych-a-decoder"]
    assert container(decoder)["args"][-2:] == ["--threads", "2"]
    variables = environment(decoder)
    assert variables["TRIPTYCH_ENABLE_PREFIX_CACHING"] == "false"
    assert variables["TRIPTYCH_MAX_IMAGE_PIXELS"] == "64000000"
    assert variables["TRIPTYCH_ALLOWED_MEDIA_DOMAINS"] == "a b"


def test_gpus_and_autoscaling():
    objects = render(example_values("gpu"))
    metrics = {}
    for name, autoscaler in of_kind(objects, "HorizontalPodAutoscaler").items():
        metrics[name] = autoscaler["spec"]["metrics"][0]["pods"]["metric"]["name"]
        deployment = objects["Deployment", name]
        assert "replicas" not in deployment["spec"]
        assert container(deployment)["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert metrics == {
        "triptych-vision-encoder": "triptych_encoder_backlog",
        "triptych-vision-decoder": "vllm:num_requests_waiting",
        "triptych-speech-pod": "vllm:num_requests_waiting",
    }


def test_secrets_go_only_where_they_are_needed_and_a_read_only_cache_is_offline():
    values = {
        "apiKey": {"value": "k"},
        "hubToken": {"existingSecret": "hub"},
        "modelCache": {"existingClaim": "weights", "readOnly": True},
    }
    objects = render(values)
    deployments = of_kind(objects, "Deployment")
    assert list(of_kind(objects, "Secret")) == ["triptych-api-key"]
    with_api_key = {name for name in deployments if "TRIPTYCH_API_KEY" in environment(deployments[name])}
    assert with_api_key == {"triptych-gateway", "triptych-smolvlm-tokenizer"}
    assert environment(deployments["triptych-smolvlm-decoder"]).keys() >= {"HF_TOKEN", "HF_HUB_OFFLINE"}


@pytest.mark.parametrize("value", [" \n", 123, False])
def test_api_key_that_is_blank_or_not_a_string_is_refused(value):
    with pytest.raises(ValueError, match="apiKey"):
        render({"apiKey": {"value": value}})


def test_changed_api_key_restarts_only_the_pods_that_have_it():
    before = of_kind(render({"apiKey": {"value": "a"}}), "Deployment")
    after = of_kind(render({"apiKey": {"value": "b"}}), "Deployment")
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"triptych-gateway", "triptych-smolvlm-tokenizer"}


def test_stage_can_have_a_volume_of_its_own():
    volume = {"name": "kept", "emptyDir": {}}
    mount = {"name": "kept", "mountPath": "/kept"}
    objects = render({"encoder": {"extraVolumes": [volume], "extraVolumeMounts": [mount]}})
    encoder = objects["Deployment", "triptych-smolvlm-encoder"]
    assert volume in encoder["spec"]["template"]["spec"]["volumes"]
    assert mount in container(encoder)["volumeMounts"]


@pytest.mark.parametrize(
    ("values", "threads"),
    [
        ({"decoder": {"resources": {"requests": {"cpu": "2500m"}}}}, "3"),
        ({"decoder": {"resources": {"requests": {"cpu": 1}}}}, "2"),
        ({"decoder": {"resources": {"limits": {"cpu": 8}}}}, None),
        ({"settings": {"threads": 5}}, "5"),
    ],
)
def test_a_pod_without_a_cpu_limit_has_the_threads_that_it_requests(values, threads):
    [decoder] = [each for name, each in of_kind(render(values), "Deployment").items() if "decoder" in name]
    assert environment(decoder).get("TRIPTYCH_THREADS") == threads


def test_compiled_kernels_outlive_a_pod_where_there_is_a_claim():
    def cache_volume(values):
        [pod] = [each for name, each in of_kind(render(values), "Deployment").items() if "decoder" in name]
        [name] = [each["name"] for each in container(pod)["volumeMounts"] if each["mountPath"] == "/cache"]
        [volume] = [each for each in pod["spec"]["template"]["spec"]["volumes"] if each["name"] == name]
        return volume.get("persistentVolumeClaim", {}).get("claimName")

    assert cache_volume({}) is None
    assert cache_volume({"modelCache": {"existingClaim": "models"}}) == "models"
    assert cache_volume({"modelCache": {"existingClaim": "models", "readOnly": True}}) is None
    assert cache_volume({"kernelCache": {"persistentVolumeClaim": {"claimName": "kernels"}}}) == "kernels"


def test_the_dashboard_is_offered_to_grafana():
    config_map = render({"grafanaDashboard": {"enabled": True}})["ConfigMap", "triptych-dashboard"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(config_map["data"]["triptych.json"])["panels"]


def test_a_pod_that_asks_for_a_gpu_insists_on_it():
    deployments = of_kind(render(example_values("gpu")), "Deployment")
    on_gpu = {name for name, each in deployments.items() if "--device=cuda" in container(each)["args"]}
    assert on_gpu == {"triptych-vision-encoder", "triptych-vision-decoder", "triptych-speech-pod"}
    by_limit = of_kind(render({"decoder": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}), "Deployment")
    assert sum("--device=cuda" in container(each)["args"] for each in by_limit.values()) == 1


def test_the_ingress_reaches_every_route_that_takes_a_body():
    [ingress] = of_kind(render({"ingress": {"enabled": True}}), "Ingress").values()
    prefixes = tuple(each["path"] for each in ingress["spec"]["rules"][0]["http"]["paths"])
    paths = [row.endpoint.removeprefix("POST ") for row in ROWS if row.endpoint.startswith("POST ")]
    assert {path for path in paths if not path.startswith(prefixes)} == {"/ping"}
