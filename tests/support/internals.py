"""The one place where tests reach into private attributes, so that a refactoring has one file to follow."""


def bound_calls_paired(adapter):
    """For each UNet program that a host's adapter has bound, whether it shares work between the halves of its rows."""
    return [key.paired for key in adapter._ports]


def comfyui_adapter(unet):
    """The adapter that runs this UNet of ComfyUI's."""
    from impasto.hosts.comfyui import _unet_takeovers  # the module needs ComfyUI, or an imitation of it

    return _unet_takeovers[unet].adapter


def forge_adapter(hook, model):
    """The adapter that runs the UNet of this model of Forge's."""
    return hook._unet_takeovers[model].adapter


def encoding_to(latent):
    """A context in which every picture encodes to this latent: [height, width, 4], times the model's latent scale."""
    from unittest import mock

    return mock.patch("impasto.pipeline.images.autoencoder.Autoencoder.encode", return_value=latent)


def packed_places(weights):
    """Where a weight store has put each unit, in the order of packing."""
    return list(weights._places.values())


def has_nvidia_driver():
    from impasto.pipeline import devices

    return devices._has_nvidia_driver()


def hide_cpu_extension(monkeypatch):
    """Make it look as if the CPU kernels had not been built."""
    monkeypatch.setattr("impasto.backends.cpu.extension._failure", ModuleNotFoundError())


def setup_of(owner):
    """The ModelOnDevice of a pipeline or of a host's adapter."""
    return owner._setup


def executor_of(owner):
    """The executor of a pipeline or of an upscaler."""
    return owner._executor


def bound_stages(owner):
    return list(owner._executor._programs)


def loaded_weights(owner):
    return list(owner._executor._weights.values())


def spoil_arena(backend):
    """Fill a CPU back end's arena with NaN."""
    backend._arena[:] = 0xFF


def pretend_hardware(monkeypatch, pci_devices, *, has_nvidia_driver):
    from impasto.pipeline import devices

    monkeypatch.setattr(devices, "_PCI_DEVICES", pci_devices)
    monkeypatch.setattr(devices, "_has_nvidia_driver", lambda: has_nvidia_driver)
