"""Installs, upgrades and uninstalls the chart on a real API server. It has no nodes, so no pod runs."""

import json
import subprocess

import pytest
import trustme
import yaml

from support.charts import CHART, example_values, helm, parse_manifests
from support.processes import Command, eventually, free_port
from support.programs import require_program

pytestmark = pytest.mark.slow

NAMESPACE = "strict"
RELEASE = "demo"
SERVICE_MONITOR_CRD = """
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


def kubectl(*arguments, stdin=None):
    command = [require_program("kubectl"), *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


def write_credentials(folder, port):
    """Writes the API server's certificates and token, and a kubeconfig that uses them."""
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(folder / "signing.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    (folder / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """An API server whose namespace enforces the restricted Pod Security level. KUBECONFIG points at it."""
    port = free_port()
    write_credentials(tmp_path, port)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    etcd_url = f"http://127.0.0.1:{port + 1}"
    etcd_flags = f"""--listen-client-urls {etcd_url} --advertise-client-urls {etcd_url}
        --listen-peer-urls http://127.0.0.1:{port + 2}"""
    server_flags = f"""--etcd-servers {etcd_url} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
        --secure-port {port} --tls-cert-file tls.pem --tls-private-key-file tls.pem
        --token-auth-file tokens.csv --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
        --service-account-issuer test --service-account-key-file signing.pem
        --service-account-signing-key-file signing.pem"""
    with (
        Command(*etcd_flags.split(), program=require_program("etcd"), cwd=tmp_path),
        Command(*server_flags.split(), program=require_program("kube-apiserver"), cwd=tmp_path) as server,
    ):
        eventually(lambda: kubectl("get", "--raw", "/readyz").stdout == "ok", 120)
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        kubectl("create", "namespace", NAMESPACE).check_returncode()
        kubectl("label", "namespace", NAMESPACE, *labels).check_returncode()
        kubectl("create", "serviceaccount", "default").check_returncode()
        kubectl("apply", "-f", "-", stdin=SERVICE_MONITOR_CRD).check_returncode()
        yield
        server.process.kill()


def installed(kinds):
    """Returns the release's objects of these comma-separated kinds."""
    result = kubectl("get", kinds, "-l", f"app.kubernetes.io/instance={RELEASE}", "-o", "json")
    return json.loads(result.stdout)["items"]


def admission_errors(pod_template):
    """Returns the errors and warnings that the API server gives for a pod made from this template."""
    pod = pod_template | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}}
    return kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod)).stderr


def test_install_upgrade_and_uninstall_under_the_restricted_level(cluster):
    assert "violate" not in helm("install", RELEASE, CHART)
    assert len(installed("deployments")) == 4

    assert "violate" not in helm("upgrade", RELEASE, CHART, values=example_values("cpu"))
    assert len(installed("deployments")) == 7

    values = example_values("gpu")
    values["ingress"] = {"enabled": True, "host": "a.example", "tlsSecret": "tls"}
    values["apiKey"] = {"value": "k"}
    assert "violate" not in helm("upgrade", RELEASE, CHART, values=values)
    assert len(installed("deployments")) == 5

    pods = [deployment["spec"]["template"] for deployment in installed("deployments")]
    pods += parse_manifests(helm("get", "hooks", RELEASE))
    assert [admission_errors(pod) for pod in pods] == [""] * 6
    # This shows that the level is really enforced.
    pods[0]["spec"]["securityContext"] = {}
    assert "violates PodSecurity" in admission_errors(pods[0])

    kinds = "deployments,services,secrets,ingresses,networkpolicies,hpa,pdb,servicemonitors"
    assert len({manifest["kind"] for manifest in installed(kinds)}) == 8
    helm("uninstall", RELEASE)
    assert installed(kinds) == []
