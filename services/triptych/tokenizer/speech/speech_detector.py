"""Silero VAD, a network of 300,000 weights that tells speech from music, tones and noise.

The weights come from the `silero-vad` package. Its own model takes one frame a call, which costs twenty times
the CPU time of running all of a window's frames at once, as here.
"""

from importlib.metadata import distribution

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.voice_activity import FRAME_SECONDS, samples_per_frame

_WEIGHTS_PATH = "silero_vad/data/silero_vad_16k.safetensors"
_SAMPLE_RATE = 16_000
_STEP_SAMPLES = 512
_CONTEXT_SAMPLES = 64
_FFT_SIZE = 256
_KERNEL_SIZE = 3
_CONVOLUTION_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}

_TARGET_LEVEL = 0.15
"""The RMS to which the loudest step nearby is scaled. The network misses speech that is much quieter."""
_MIN_LEVEL = 1e-4
_LEVEL_RADIUS_STEPS = 24
_WARM_UP_STEPS = 64
"""The first steps are run twice, since from an empty state the network takes music for speech."""


class SpeechDetector:
    """Gives the probability of speech in each frame of some audio. Threads may share one."""

    def __init__(self) -> None:
        self._weights = load_file(str(distribution("silero-vad").locate_file(_WEIGHTS_PATH)))
        hidden_size = self._weights["lstm_cell.weight_hh"].shape[1]
        self._lstm = torch.nn.LSTM(hidden_size, hidden_size)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        self._lstm.load_state_dict({f"{name}_l0": self._weights[f"lstm_cell.{name}"] for name in names})
        # The first row of the Fourier basis is the window function.
        self._fft_window = self._weights["stft_conv.weight"][0, 0]

    @torch.inference_mode()
    def frame_probabilities(self, samples: Samples, sample_rate: int) -> NDArray[np.float32]:
        """Returns the probability of speech in each whole frame of 20 ms, at any loudness, [num_frames]."""
        num_frames = len(samples) // samples_per_frame(sample_rate)
        if sample_rate != _SAMPLE_RATE:
            samples = soxr.resample(samples, sample_rate, _SAMPLE_RATE)
        steps = split_into_steps(samples)
        levels = torch.from_numpy(steps.numpy().std(axis=1))[None]
        levels = F.max_pool1d(levels, 2 * _LEVEL_RADIUS_STEPS + 1, stride=1, padding=_LEVEL_RADIUS_STEPS)
        steps = steps * (_TARGET_LEVEL / levels.clamp(min=_MIN_LEVEL)).T
        probabilities = self.forward(steps, _WARM_UP_STEPS).numpy()
        frame_centers = (np.arange(num_frames) + 0.5) * FRAME_SECONDS
        step_indices = (frame_centers * _SAMPLE_RATE / _STEP_SAMPLES).astype(int)
        return np.asarray(probabilities[step_indices], np.float32)

    def forward(self, steps: Tensor, num_warm_up_steps: int = 0) -> Tensor:
        """Runs the network on the result of `split_into_steps`. Returns probabilities, [num_steps]."""
        weights = self._weights
        padded = F.pad(steps, (0, _CONTEXT_SAMPLES), "reflect")
        spectra = torch.fft.rfft(padded.unfold(1, _FFT_SIZE, _FFT_SIZE // 2) * self._fft_window)
        hidden = (spectra.real.square() + spectra.imag.square()).sqrt()
        for name, stride in _CONVOLUTION_STRIDES.items():
            # Over four positions or fewer, a matrix product is several times as fast as `conv1d`.
            patches = F.pad(hidden, (0, 0, 1, 1)).unfold(1, _KERNEL_SIZE, stride).flatten(2)
            hidden = F.linear(patches, weights[f"{name}.weight"].flatten(1), weights[f"{name}.bias"]).relu()
        hidden = hidden[:, 0]
        hidden, _ = self._lstm(torch.cat([hidden[:num_warm_up_steps], hidden]))
        hidden = hidden[-len(steps) :].relu()
        return F.linear(hidden, weights["final_conv.weight"][0].T, weights["final_conv.bias"]).sigmoid()[:, 0]


def split_into_steps(samples: Samples) -> Tensor:
    """Returns each 32 ms of audio at 16 kHz after the 4 ms before it, [num_steps, 576]."""
    padded = np.pad(samples.astype(np.float32), (_CONTEXT_SAMPLES, -len(samples) % _STEP_SAMPLES))
    return torch.from_numpy(padded).unfold(0, _CONTEXT_SAMPLES + _STEP_SAMPLES, _STEP_SAMPLES)
