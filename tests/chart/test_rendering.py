import json
import re

import pytest

from support.charts import CHART, container, example, helm, of_kind, render
from triptych.cli.flags import flag
from triptych.core.settings import DECLARATIONS

OWNED_BY_THE_CHART = {
    *("host", "port", "grpc_port", "uds", "health_port", "grpc_health_port", "metrics_port", "metrics_from"),
    *("tokenizer_address", "encoder_address", "decoder_address", "drain_timeout", "shared_cores_file"),
    *("api_key", "served_model_name", "ssl_certfile", "ssl_keyfile", "tokenizer_ca_file"),
}


def selected(objects, labels):
    return [
        name
        for name, each in of_kind(objects, "Deployment").items()
        if labels.items() <= each["spec"]["template"]["metadata"]["labels"].items()
    ]


def test_lint():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)


def test_the_schema_has_every_setting_that_is_the_users():
    schema = json.loads((CHART / "values.schema.json").read_text())
    names = {flag(name)[2:] for name in DECLARATIONS.keys() - OWNED_BY_THE_CHART}
    assert set(schema["definitions"]["settings"]["propertyNames"]["enum"]) == names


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
def test_a_bad_value_is_named(values, problem):
    with pytest.raises(ValueError, match=problem):
        render(values)


def test_every_service_selects_one_workload_and_names_fit():
    objects = render(
        example("gpu") | {"models": [*example("gpu")["models"], {"name": "n" * 24, "model": "a"}]}, "1" * 53
    )
    for name, service in of_kind(objects, "Service").items():
        assert re.fullmatch("[a-z][a-z0-9-]{,62}", name)
        assert len(selected(objects, service["spec"]["selector"])) == 1


def test_only_a_models_own_tokenizers_reach_its_stages():
    objects = render(example("cpu"))
    reached = {}
    for policy in of_kind(objects, "NetworkPolicy").values():
        [target] = selected(objects, policy["spec"]["podSelector"]["matchLabels"])
        calls, scrapes = policy["spec"]["ingress"]
        assert (calls["ports"], scrapes["ports"]) == ([{"port": 50051}], [{"port": 9090}])
        reached[target] = selected(objects, calls["from"][0]["podSelector"]["matchLabels"])
    assert reached == {
        f"triptych-{model}-{stage}": [f"triptych-{model}-tokenizer"]
        for model in ("vision", "speech")
        for stage in ("encoder", "decoder")
    }


def test_a_models_values_come_before_a_stages_and_those_before_all():
    own = {
        "decoder": {"replicas": 0, "extraArgs": ["--threads", 2]},
        "settings": {"enable-prefix-caching": False},
    }
    values = {
        "workload": {"replicas": 2, "nodeSelector": {"pool": "a"}},
        "decoder": {"replicas": 3},
        "settings": {
            "enable-prefix-caching": True,
            "max-image-pixels": 64_000_000,
            "allowed-media-domains": ["a", "b"],
        },
        "models": [
            {"name": "a", "model": "a", "textOnly": True} | own,
            {"name": "b", "model": "b", "textOnly": True},
        ],
    }
    deployments = of_kind(render(values), "Deployment")
    assert [each["spec"]["replicas"] for _, each in sorted(deployments.items())] == [0, 2, 3, 2, 2]
    decoder = container(deployments["triptych-a-decoder"])
    assert decoder["args"][-2:] == ["--threads", "2"]
    assert {each["name"]: each["value"] for each in decoder["env"]}.items() >= {
        "TRIPTYCH_ENABLE_PREFIX_CACHING": "false",
        "TRIPTYCH_MAX_IMAGE_PIXELS": "64000000",
        "TRIPTYCH_ALLOWED_MEDIA_DOMAINS": "a b",
    }.items()


def test_gpus_and_autoscaling():
    objects = render(example("gpu"))
    metrics = {
        name: each["spec"]["metrics"][0]["pods"]["metric"]["name"]
        for name, each in of_kind(objects, "HorizontalPodAutoscaler").items()
    }
    assert metrics == {
        "triptych-vision-encoder": "triptych_encoder_backlog",
        "triptych-vision-decoder": "vllm:num_requests_waiting",
        "triptych-speech-pod": "vllm:num_requests_waiting",
    }
    for name in metrics:
        assert "replicas" not in objects["Deployment", name]["spec"]
        assert container(objects["Deployment", name])["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_secrets_go_only_where_they_are_needed_and_a_read_only_cache_is_offline():
    values = {"apiKey": {"value": "k"}, "hubToken": {"existingSecret": "hub"}}
    objects = render(values | {"modelCache": {"existingClaim": "weights", "readOnly": True}})
    variables = {
        name: {each["name"] for each in container(it)["env"]}
        for name, it in of_kind(objects, "Deployment").items()
    }
    assert list(of_kind(objects, "Secret")) == ["triptych-api-key"]
    assert {name for name in variables if "TRIPTYCH_API_KEY" in variables[name]} == {
        "triptych-gateway",
        "triptych-smolvlm-tokenizer",
    }
    assert variables["triptych-smolvlm-decoder"] >= {"HF_TOKEN", "HF_HUB_OFFLINE"}


def test_a_changed_key_restarts_only_the_pods_that_have_it():
    before, after = (of_kind(render({"apiKey": {"value": key}}), "Deployment") for key in "ab")
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"triptych-gateway", "triptych-smolvlm-tokenizer"}


def test_a_stage_can_have_a_volume_of_its_own():
    volume, mount = {"name": "kept", "emptyDir": {}}, {"name": "kept", "mountPath": "/kept"}
    objects = render({"encoder": {"extraVolumes": [volume], "extraVolumeMounts": [mount]}})
    encoder = objects["Deployment", "triptych-smolvlm-encoder"]
    assert volume in encoder["spec"]["template"]["spec"]["volumes"]
    assert mount in container(encoder)["volumeMounts"]
