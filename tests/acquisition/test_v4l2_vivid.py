"""Captures through V4L2 from the kernel's vivid driver, in an emulated guest that needs no KVM or root.

It needs Debian on x86-64, with qemu-system-x86, busybox-static and kmod. It downloads Debian's kernel.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trapd.core.faults import FaultCode

GUEST_SCRIPT = Path(__file__).parents[1] / "support/vivid_guest.py"
MODULE_NAMES = ("virtio_pci", "9pnet_virtio", "9p", "vivid")
# The guest has no network, and runs this Python from the host's file system, which it mounts read-only.
INIT_TEMPLATE = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t proc proc /host/proc
/busybox chroot /host '{python}' -B -I '{script}'
/busybox poweroff -f
"""


def run_tool(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def unpack_kernel(directory):
    """Return the path of the kernel image. Its modules are unpacked beside it."""
    dependencies = run_tool("apt-cache", "depends", "linux-image-amd64", text=True)
    run_tool("apt-get", "download", re.search(r"Depends: (linux-image-\S+)", dependencies)[1], cwd=directory)
    run_tool("dpkg-deb", "--extract", next(directory.glob("*.deb")), directory)
    return next(directory.glob("boot/vmlinuz-*"))


def build_initramfs(kernel_path, directory):
    kernel_root = kernel_path.parents[1]
    version = kernel_path.name.removeprefix("vmlinuz-")
    run_tool("/sbin/depmod", "-b", kernel_root, version)
    listing = run_tool(
        "/sbin/modprobe", "-d", kernel_root, "-S", version, "--show-depends", "-a", *MODULE_NAMES, text=True
    )
    module_paths = [Path(path) for path in dict.fromkeys(re.findall(r"insmod (\S+)", listing))]
    (directory / "host").mkdir(parents=True)
    for path in [*module_paths, shutil.which("busybox")]:
        shutil.copy(path, directory)
    modules = " ".join(path.name for path in module_paths)
    init_path = directory / "init"
    init_path.write_text(INIT_TEMPLATE.format(modules=modules, python=sys.executable, script=GUEST_SCRIPT))
    init_path.chmod(0o755)
    names = "\n".join(path.name for path in directory.iterdir())
    archive_path = directory.with_suffix(".cpio")
    archive_path.write_bytes(
        run_tool("busybox", "cpio", "-o", "-H", "newc", input=names.encode(), cwd=directory)
    )
    return archive_path


def boot_guest(kernel_path, initramfs_path):
    """Return the guest's console output. With `icount`, its clock does not depend on the host's speed."""
    options = {
        "-cpu": "max",
        "-m": "1024",
        "-icount": "shift=0,sleep=off",
        "-display": "none",
        "-serial": "stdio",
        "-kernel": kernel_path,
        "-initrd": initramfs_path,
        "-append": "console=ttyS0 quiet panic=-1",
        "-virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    }
    arguments = [argument for option in options.items() for argument in option]
    return run_tool(
        "qemu-system-x86_64", "-nodefaults", "-no-reboot", *arguments, stdin=subprocess.DEVNULL, text=True
    )


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-system-x86_64", "busybox", "/sbin/depmod", "apt-get"])),
    reason="needs Debian's qemu-system-x86, busybox-static and kmod",
)
def test_v4l2_capture_on_vivid_is_fresh_and_reports_faults(tmp_path):
    kernel_path = unpack_kernel(tmp_path)
    console_output = boot_guest(kernel_path, build_initramfs(kernel_path, tmp_path / "initramfs"))
    print(kernel_path.name, console_output)
    observations = dict(map(json.loads, re.findall(r"OBSERVED (.+)", console_output)))
    assert observations.pop("opencv_stale_count") >= 6, (
        "the driver must buffer frames, or this proves nothing"
    )
    assert observations == {
        "trapd_stale_count": 0,
        "fixed_camera_shapes": [[480, 640, 3]],
        "unsupported_size": FaultCode.CAMERA_SIZE,
        "unsupported_exposure": FaultCode.CAMERA_CONTROL,
        "unsupported_focus": FaultCode.CAMERA_CONTROL,
        "frozen": FaultCode.CAMERA_FROZEN,
        "reopened": None,
        "disconnected": FaultCode.CAMERA_LOST,
    }
