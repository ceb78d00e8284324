"""A real Kubernetes: the control plane n1, and the kubelets n2 and n3. It needs cgroup v1.

Images are a few symlinks. Every container gets this machine's /usr and the tests' Python
mounted, which is far quicker than building an image.
"""

import contextlib
import hashlib
import io
import json
import secrets
import sys
import tarfile
from pathlib import Path

from testbed.helpers import ROOT, until

PROGRAMS = Path(sys.prefix) / "kubernetes"
IMAGE = "localhost/pitstop:dev"
_PAUSE = "localhost/pause:dev"


class Kubernetes:
    def __init__(self, network, lends=True):
        """Unless it `lends` them this machine's files, containers have only their image."""
        self.network = network
        self.folder = network.folder
        self.hosts = {}
        self.lends = lends
        self._cgroups = []
        network.callback(self._remove_cgroups)
        self.shared = self.folder / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self.control = self._host(1)
        self._start_control_plane()
        self._write_images()
        self.repair()
        space = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size = {"storage": "1Gi"}
        volume = space | {"capacity": size, "hostPath": {"path": str(self.shared)}}
        claim = space | {"resources": {"requests": size}}
        for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
            item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "pitstop"}, "spec": spec}
            self.kubectl("apply", "--filename=-", stdin=json.dumps(item))

    def kubectl(self, *words, **options):
        return self.control.run("kubectl", *words, **options).stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def _host(self, number):
        host = self.hosts[f"n{number}"] = self.network.add(number)
        host.env = {
            "PATH": f"{PROGRAMS}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            "KUBECACHEDIR": str(self.folder / "cache"),
        }
        for other in {2, 3} - {number}:
            host.run("ip", "route", "add", f"10.244.{other}.0/24", "via", f"10.77.0.{other}")
        return host

    def _file(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def _start_control_plane(self):
        host = self.control
        token = secrets.token_hex(16)
        key = self.folder / "accounts.key"
        authority = str(self.folder / "certificates" / "apiserver.crt")
        server = {"server": "https://10.77.0.1:6443", "certificate-authority": authority}
        kubeconfig = self._file(
            "kubeconfig",
            {
                **{"apiVersion": "v1", "kind": "Config", "current-context": "test"},
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            },
        )
        host.run("openssl", "genrsa", "-out", key, 2048)
        host.start("etcd", "--data-dir=/run/etcd", "--log-level=error")
        host.start(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
            f"--cert-dir={self.folder}/certificates",
            f"--token-auth-file={self._file('tokens', f'{token},test,test,system:masters')}",
            *(f"--service-account-{use}-file={key}" for use in ("key", "signing-key")),
            "--service-account-issuer=https://kubernetes.default.svc",
            *("--advertise-address=10.77.0.1", "--service-cluster-ip-range=10.96.0.0/24"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        until(lambda: self.kubectl("get", "--raw=/readyz", code=None) == "ok", pause=0.5)
        common = (f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0")
        host.start("kube-scheduler", *common)
        host.start(
            *("kube-controller-manager", *common, f"--root-ca-file={authority}"),
            *("--flex-volume-plugin-dir=/run/flex", "--node-monitor-grace-period=25s"),
        )
        zones = "cluster.local in-addr.arpa"
        plugins = f"kubernetes {zones} {{\nkubeconfig {kubeconfig} test\n}}"
        elsewhere = ". {\ntemplate ANY ANY {\nrcode NXDOMAIN\n}\n}"
        corefile = self._file("Corefile", f"{zones} {{\n{plugins}\n}}\n{elsewhere}\n")
        host.start("coredns", "-conf", corefile)

    def _write_images(self):
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as archive:
            for name in ("bin", "lib", "lib64", "tmp"):
                entry = tarfile.TarInfo(name)
                entry.type = tarfile.SYMTYPE
                entry.linkname = f"usr/{name}"
                if name == "tmp":
                    entry.type = tarfile.DIRTYPE
                    entry.linkname = ""
                    entry.mode = 0o1777
                archive.addfile(entry)
            archive.add("/usr/bin/catatonit", "pause")
        variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin", "OMP_NUM_THREADS": 1}
        variables |= {"HOME": "/tmp", "USER": "pitstop"}
        variables["PYTHONPATH"] = f"{ROOT}:{ROOT}/tests:{ROOT}/tests/testbed/site"
        settings = {"Env": [f"{k}={v}" for k, v in variables.items()], "Cmd": ["/pause", "-P"]}
        digest = f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"
        arch = self.control.run("dpkg", "--print-architecture").stdout.strip()
        image = {"architecture": arch, "os": "linux", "config": settings}
        files = {
            "layer.tar": layer.getvalue(),
            "image.json": image | {"rootfs": {"type": "layers", "diff_ids": [digest]}},
            "manifest.json": [
                {"Config": "image.json", "RepoTags": [IMAGE, _PAUSE], "Layers": ["layer.tar"]}
            ],
        }
        with tarfile.open(self.folder / "images.tar", "w") as archive:
            for name, content in files.items():
                raw = content if isinstance(content, bytes) else json.dumps(content).encode()
                entry = tarfile.TarInfo(name)
                entry.size = len(raw)
                archive.addfile(entry, io.BytesIO(raw))

    def repair(self):
        """Boots the kubelets that are off, and waits until both are ready."""
        for number in (2, 3):
            if f"n{number}" not in self.hosts:
                self.kubectl("delete", "node", f"n{number}", "--ignore-not-found")
                self._start_kubelet(self._host(number))
        ready = ("wait", "--for=condition=Ready", "node/n2", "node/n3", "--timeout=2s")
        until(lambda: self.kubectl(*ready, code=None).count("met") == 2, pause=0.5)
        until(lambda: self.kubectl("get", "serviceaccount/default", code=None), pause=0.5)

    def _start_kubelet(self, host):
        home = f"{host.name}-{secrets.token_hex(2)}"
        for name in ("lib", "log"):
            (self.folder / home / name).mkdir(parents=True)
            host.run("mount", "--bind", self.folder / home / name, f"/var/{name}")
        # The kubelet wants these values. It gets private copies, and may not write the real ones.
        wanted = {"vm/overcommit_memory": "1", "kernel/panic": "10", "kernel/panic_on_oops": "1"}
        for key, value in wanted.items():
            host.run("mount", "--bind", self._file(f"{home}/{key}", value), f"/proc/sys/{key}")
        settings = {
            **{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"},
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            **{"protectKernelDefaults": True, "makeIPTablesUtilChains": False, "oomScoreAdj": 0},
            **{"clusterDNS": ["10.77.0.1"], "clusterDomain": "cluster.local", "resolvConf": ""},
            **{"imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "100Mi"}},
            **{"volumePluginDir": "/var/lib/plugins", "nodeStatusUpdateFrequency": "4s"},
            **{"nodeLeaseDurationSeconds": 16, "failSwapOn": False},
        }
        joins, mounts = self._private_cgroups(home)
        node = [
            "umount --recursive /sys/fs/cgroup; mount -t tmpfs tmpfs /sys/fs/cgroup",
            *mounts,
            "mount --make-rshared /",
            f"containerd --config {self._containerd_settings(host, home)} &",
            f"until ctr -n k8s.io images import {self.folder}/images.tar; do sleep 0.2; done",
            f"exec kubelet --config {self._file(f'{home}/kubelet', settings)} "
            f"--kubeconfig $KUBECONFIG --node-ip {host.address}",
        ]
        script = self._file(f"{home}/node.sh", "\n".join(node))
        host.start("sh", "-ec", "\n".join([*joins, f"exec unshare --cgroup sh -e {script}"]))

    def _private_cgroups(self, name):
        """Shell lines that enter new cgroups below ours, and lines that mount those as roots."""
        joins = []
        mounts = []
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, ours = line.split(":", 2)
            root = Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified")
            (group := root / ours.lstrip("/") / f"pitstop-test-{name}").mkdir()
            self._cgroups.append(group)
            for file in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (group / file).write_text((group.parent / file).read_text())
            options = f"none,{controllers}" if "=" in controllers else controllers
            kind = f"cgroup -o {options}" if controllers else "cgroup2"
            joins.append(f"echo $$ > {group}/cgroup.procs")
            mounts.append(f"mkdir {root}; mount -t {kind} cgroup {root}")
        return joins, mounts

    def _containerd_settings(self, host, home):
        routes = [{"dst": "10.244.0.0/16"}, {"dst": "10.77.0.0/24"}]
        addresses = {"type": "host-local", "subnet": f"10.244.{host.number}.0/24", "routes": routes}
        bridge = {"type": "bridge", "isGateway": True, "ipam": addresses}
        network = {"cniVersion": "0.4.0", "name": "test", "plugins": [bridge]}
        # Debian's standard library, which is the demo's text, has a link into /etc.
        linked = map(str, Path("/etc").glob("python3*"))
        lent = sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT), *linked})
        spec = {"ociVersion": "1.0.2", "root": {"path": "rootfs"}, "process": {"cwd": "/"}}
        spec |= {"linux": {"namespaces": [{"type": t} for t in ("pid", "ipc", "uts", "mount")]}}
        spec["mounts"] = [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
            *(
                {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]}
                for path in lent
            ),
        ]
        networks = self._file(f"{home}/cni/test.conflist", network)
        base = self._file(f"{home}/spec.json", spec)
        cri = '[plugins."io.containerd.grpc.v1.cri"'
        lines = [
            "version = 2",
            f'[plugins."io.containerd.internal.v1.opt"]\npath = "{self.folder / home}/opt"',
            f'{cri}]\nsandbox_image = "{_PAUSE}"\nrestrict_oom_score_adj = true',
            f'{cri}.cni]\nbin_dir = "{PROGRAMS}/lib/cni"',
            f'conf_dir = "{networks.parent}"',
            f'{cri}.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"',
            f'base_runtime_spec = "{base}"' * self.lends,
        ]
        return self._file(f"{home}/containerd.toml", "\n".join(lines))

    def power_off(self, name):
        self.network.power_off(self.hosts.pop(name))

    def _remove_cgroups(self):
        """Once the hosts have ended, which were started later."""
        until(
            lambda: not any(f.read_text() for g in self._cgroups for f in g.glob("**/cgroup.procs"))
        )
        for group in self._cgroups:
            for folder in sorted([group, *group.glob("**/")], reverse=True):
                with contextlib.suppress(OSError):
                    folder.rmdir()
