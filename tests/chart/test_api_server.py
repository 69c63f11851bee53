"""Install, upgrade and uninstall, against a real API server. It has no nodes, so no pod runs."""

import json
import subprocess

import pytest
import trustme
import yaml

from support.charts import CHART, example, helm
from support.processes import Command, eventually, free_port
from support.programs import require_program

MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def kubectl(*arguments, given=None):
    return subprocess.run(
        [require_program("kubectl"), *arguments], input=given, capture_output=True, text=True, check=False
    )


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    port, authority = free_port(), trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.private_key_pem.write_to_path(tmp_path / "signing.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    (tmp_path / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    config = {
        "clusters": [
            {
                "name": "it",
                "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"},
            }
        ],
        "users": [{"name": "it", "user": {"token": "token"}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it", "namespace": "strict"}}],
        "current-context": "it",
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    clients, peers = (f"http://127.0.0.1:{port + offset}" for offset in (1, 2))
    etcd = f"--listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers}"
    server = f"""--etcd-servers {clients} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
        --secure-port {port} --tls-cert-file tls.pem --tls-private-key-file tls.pem
        --token-auth-file tokens.csv --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
        --service-account-issuer test --service-account-key-file signing.pem
        --service-account-signing-key-file signing.pem"""
    with (
        Command(*etcd.split(), program=require_program("etcd"), cwd=tmp_path),
        Command(*server.split(), program=require_program("kube-apiserver"), cwd=tmp_path) as running,
    ):
        eventually(lambda: kubectl("get", "--raw", "/readyz").stdout == "ok", 120)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        kubectl("create", "namespace", "strict").check_returncode()
        kubectl("label", "namespace", "strict", *levels).check_returncode()
        kubectl("create", "serviceaccount", "default").check_returncode()
        kubectl("apply", "-f", "-", given=MONITORS).check_returncode()
        yield
        running.process.kill()


def objects(kinds):
    return json.loads(kubectl("get", kinds, "-l", "app.kubernetes.io/instance=demo", "-o", "json").stdout)[
        "items"
    ]


def admit(pod):
    pod = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}}
    return kubectl("create", "--dry-run=server", "-f", "-", given=json.dumps(pod)).stderr


def test_install_upgrade_and_uninstall_under_the_restricted_level(cluster):
    assert "violate" not in helm("install", "demo", CHART)
    assert len(objects("deployments")) == 4
    extras = {"ingress": {"enabled": True, "host": "a.example", "tlsSecret": "tls"}, "apiKey": {"value": "k"}}
    for values, count in ((example("cpu"), 7), (example("gpu") | extras, 5)):
        assert "violate" not in helm("upgrade", "demo", CHART, values=values)
        assert len(objects("deployments")) == count
    pods = [each["spec"]["template"] for each in objects("deployments")]
    pods += filter(None, yaml.safe_load_all(helm("get", "hooks", "demo")))
    assert list(map(admit, pods)) == [""] * 6
    pods[0]["spec"]["securityContext"] = {}
    assert "violates PodSecurity" in admit(pods[0])

    kinds = "deployments,services,secrets,ingresses,networkpolicies,hpa,pdb,servicemonitors"
    assert len({each["kind"] for each in objects(kinds)}) == 8
    helm("uninstall", "demo")
    assert objects(kinds) == []
