"""What a user hears about their card. TensorFlow's list of GPUs, the PCI bus and nvidia-smi are stand-ins."""

import platform
import re
import sys
import warnings
from types import SimpleNamespace

import pytest
import tensorflow as tf

import mrcnn
from mrcnn import compatibility, startup
from mrcnn.cli import main
from mrcnn.compatibility import Card, card_fault, card_warning, gpu_install_line
from mrcnn.model import DeviceError, MaskRCNN
from mrcnn.network.distribute import devices
from mrcnn.outlining.sam import Sam
from tests import support
from tests.support import ROOT, TRAINED, Data, tiny_config

T4, B200, RTX_50 = Card("Tesla T4", (7, 5)), Card("NVIDIA B200", (10, 0)), Card("GeForce RTX 5090", (12, 0))
GTX_900 = Card("GeForce GTX 970", (5, 2))
OF_2_10 = ["sm_35", "sm_50", "sm_60", "sm_70", "sm_75", "compute_80"]
OF_2_16 = ["sm_50", "sm_60", "sm_70", "sm_80", "compute_90"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with TensorFlow 2.22.1 and no GPU, to which a test can add some."""
    state = SimpleNamespace(cards={}, visible=[], splits={}, growing=[], build={"is_cuda_build": True}, packages=[])
    state.versions = {"tensorflow": "2.22.1", "installer": "pip"}
    cpus, splits_of = tf.config.list_physical_devices("CPU"), tf.config.get_logical_device_configuration

    def plug_in(*cards):
        state.cards = {tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU"): x for i, x in enumerate(cards)}
        state.visible = list(state.cards)

    def install_driver(card):
        answers = f"-L) echo 'GPU 0: {card.name}';; *) echo '{card.name}, {card.capability[0]}.{card.capability[1]}';;"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {answers} esac\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    def put_on_bus():
        (tmp_path / "pci/0").mkdir(parents=True)
        (tmp_path / "pci/0/vendor").write_text("0x10de\n")
        (tmp_path / "pci/0/class").write_text("0x030200\n")

    def listed(kind=None):
        return [x for x in (*cpus, *state.cards) if kind in (None, x.device_type)]

    def details(gpu):
        return {"device_name": state.cards[gpu].name, "compute_capability": state.cards[gpu].capability}

    state.plug_in, state.install_driver, state.put_on_bus = plug_in, install_driver, put_on_bus
    for owner, name, value in [
        (tf.config, "list_physical_devices", listed),
        (tf.config, "get_visible_devices", lambda kind: list(state.visible)),
        (tf.config, "set_visible_devices", lambda kept, kind: setattr(state, "visible", kept)),
        (tf.config, "get_logical_device_configuration", lambda x: splits_of(x) if x in cpus else state.splits.get(x)),
        (tf.config.experimental, "set_memory_growth", lambda gpu, on: state.growing.append((gpu, on))),
        (tf.config.experimental, "get_device_details", details),
        (tf.sysconfig, "get_build_info", lambda: state.build),
        (devices, "installed_versions", lambda: state.versions),
        (startup, "installed_versions", lambda: state.versions),
        (startup, "_PCI_DEVICES", tmp_path / "pci"),
        (compatibility, "metadata", SimpleNamespace(distributions=lambda name: [name] * (name in state.packages))),
    ]:
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("MRCNN_VERSION_CHECK", raising=False)
    devices._check_card.cache_clear(), devices._warn_of_unseen_gpu.cache_clear()
    yield state
    devices._check_card.cache_clear(), devices._warn_of_unseen_gpu.cache_clear()


def warnings_of(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    return [str(each.message) for each in caught if each.category is UserWarning]


def claim_one():
    return devices.device_kind(1, "auto")


@pytest.mark.parametrize(
    ("card", "version", "binaries", "fault"),
    [
        (B200, "2.22.1", None, "aborts on the NVIDIA B200 .compute capability 10.0.*nvcr.io"),
        (Card("GB10", (12, 1)), "2.22.0", None, "aborts on the GB10"),
        (RTX_50, "2.16.2", OF_2_16, r"reported to crash.*\n.*tensorflow\[and-cuda\]==2.22.1"),
        (RTX_50, "2.21.0", None, "reported to crash"),
        (GTX_900, "2.22.1", None, "too old.*needs 6.0.*2.16.2 has binaries"),
        (Card("Tesla K80", (3, 7)), "2.16.2", OF_2_16, "too old.*needs 5.0.*2.10.1 has binaries"),
        (Card("GTX 680", (3, 0)), "2.10.1", OF_2_10, "too old.*No supported version"),
    ],
)
def test_a_known_fault_names_the_card_and_what_works(card, version, binaries, fault):
    assert re.search(fault, card_fault(card, version, binaries))


@pytest.mark.parametrize(
    ("card", "version", "binaries", "compiles"),
    [
        (T4, "2.22.1", None, False),
        (GTX_900, "2.16.2", OF_2_16, False),
        (Card("RTX 4090", (8, 9)), "2.10.1", OF_2_10, False),
        (RTX_50, "2.19.1", ["sm_100", "sm_120"], False),
        (RTX_50, "2.17.0+nv25.2", None, False),
        (Card("H100", (9, 0)), "2.10.1", OF_2_10, True),
        (RTX_50, "2.22.1", None, True),
    ],
)
def test_other_cards_pass_with_a_warning_if_they_lack_binaries(card, version, binaries, compiles):
    assert card_fault(card, version, binaries) is None
    assert ("half an hour" in (card_warning(card, version, binaries) or "")) == compiles


@pytest.mark.parametrize(
    "start",
    [
        lambda out: MaskRCNN("inference", tiny_config(DEVICE="auto"), None),
        lambda out: MaskRCNN("training", tiny_config(DEVICE="auto"), out),
        lambda out: mrcnn.load(TRAINED),
        lambda out: mrcnn.train(Data(5), weights=TRAINED, size=64, out=out, replicas="all"),
        lambda out: Sam({}),
    ],
)
def test_every_way_to_a_gpu_stops_at_a_card_that_would_abort(machine, tmp_path, start):
    machine.plug_in(B200)
    with pytest.raises(DeviceError, match=r"(?s)B200.*--device cpu.*MRCNN_VERSION_CHECK=off"):
        start(tmp_path / "runs")


def test_the_check_can_be_turned_off_and_then_warns_once(machine, monkeypatch):
    machine.plug_in(B200)
    monkeypatch.setenv("MRCNN_VERSION_CHECK", "off")
    (warning,) = warnings_of(claim_one, claim_one)
    assert "half an hour" in warning


def test_only_the_gpus_in_use_are_checked(machine, monkeypatch):
    machine.plug_in(T4, B200)
    assert devices.device_kind(2, "cpu") == "CPU"
    assert claim_one() == "GPU"
    machine.plug_in(T4, B200)
    machine.splits = {machine.visible[0]: ["half", "half"]}
    assert devices.device_kind(2, "auto") == "GPU"
    with pytest.raises(DeviceError, match="B200"):
        devices.device_kind(3, "auto")
    machine.splits = {}
    monkeypatch.setenv("SLURM_LOCALID", "1")
    with pytest.raises(DeviceError, match="B200"):
        claim_one()


def test_only_the_gpus_in_use_are_claimed_and_their_memory_grows(machine):
    machine.plug_in(*[T4] * 4)
    gpus = list(machine.cards)
    assert devices.device_kind(2, "auto") == "GPU"
    assert (machine.visible, machine.growing) == (gpus[:2], [(gpus[0], True), (gpus[1], True)])
    with pytest.raises(DeviceError, match="build the one with the most first"):
        devices.device_kind(4, "auto")


@pytest.mark.parametrize(("count", "parts"), [(1, [6]), (2, [1, 5]), (8, [1] * 8)])
def test_the_gpu_tests_get_six_replicas_on_any_number_of_gpus(machine, monkeypatch, count, parts):
    machine.plug_in(*[T4] * count)
    monkeypatch.setattr(tf.config, "set_logical_device_configuration", machine.splits.__setitem__)
    # These settings would outlast the test.
    monkeypatch.setattr(support.TinyConfig, "DEVICE", "cpu")
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", lambda: None)
    monkeypatch.setattr(tf.random, "set_seed", lambda seed: None)
    assert "Tesla T4" in support.use_real_gpus()
    assert [len(split) for split in machine.splits.values()] == parts
    assert [devices.device_kind(replicas, tiny_config().DEVICE) for replicas in (1, 6)] == ["GPU", "GPU"]
    assert devices.has_nccl(2) == (count > 1 and sys.platform == "linux")


def test_a_card_without_the_extra_gets_the_command_once_though_tensorflow_was_imported_first(machine):
    machine.install_driver(T4)
    (warning,) = warnings_of(lambda: MaskRCNN("inference", tiny_config(DEVICE="auto"), None), claim_one)
    assert '\n  python -m pip install "tensorflow[and-cuda]==2.22.1" "nvidia-cudnn-cu12<9.11"\n' in warning
    assert "extra, which brings CUDA and cuDNN, is not installed" in warning


def test_the_command_installs_what_the_extra_does():
    extra = re.search(r"(?ms)^gpu = \[$(.*?)^\]", (ROOT / "pyproject.toml").read_text())[1]
    assert re.findall(r'"(.*?)"', gpu_install_line("0").replace("==0", "")) == re.findall(r'"(.*?);', extra)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"versions": {"tensorflow": "2.19.1", "installer": "uv"}},
            r'\n  uv pip install "tensorflow\[and-cuda\]==2.19',
        ),
        ({"versions": {"tensorflow": "2.19.1", "installer": "conda"}}, "conda install"),
        ({"versions": {"tensorflow": "2.15.0"}}, "did not find CUDA and cuDNN"),
        ({"build": {"is_cuda_build": False}}, "built without CUDA"),
        ({"packages": ["nvidia-cudnn-cu12", "nvidia-cuda-nvcc-cu12"]}, "could not load them"),
    ],
)
def test_the_advice_follows_the_installation(machine, change, cause):
    machine.install_driver(T4)
    vars(machine).update(change)
    assert re.search(cause, startup.why_no_gpu())


def test_a_missing_driver_an_old_card_and_windows_get_no_install_command(machine, monkeypatch):
    machine.put_on_bus()
    reasons = [startup.why_no_gpu()]
    machine.install_driver(GTX_900)
    reasons.append(startup.why_no_gpu())
    machine.build = {"is_cuda_build": False}
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    reasons.append(startup.why_no_gpu())
    for reason, cause in zip(reasons, ("driver is missing", "too old", "native Windows"), strict=True):
        assert cause in reason
        assert "pip install" not in reason


def test_no_card_an_unwanted_card_and_a_working_card_get_no_warning(machine, monkeypatch):
    assert startup.why_no_gpu() is None
    machine.install_driver(T4)
    assert not warnings_of(lambda: devices.device_kind(1, "cpu"))
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "-1")
        assert startup.why_no_gpu() is None
    machine.plug_in(T4)
    assert not warnings_of(claim_one)


@pytest.mark.parametrize(("cards", "cause"), [([B200], "aborts on the NVIDIA B200"), ([], "pip install")])
def test_the_doctor_fails_for_a_card_that_cannot_be_used(machine, capsys, cards, cause):
    machine.install_driver(T4)
    machine.plug_in(*cards)
    assert main(["doctor", "--only", "setup"]) == 1
    assert re.search(f"(?s)setup: FAILED.*{cause}", capsys.readouterr().out)
    assert main(["doctor", "--only", "setup", "--device", "cpu"]) == 0
