"""ONNX's random numbers and Fourier transforms."""

import numpy as np
import pytest
from onnx_texts import assert_matches, normal, parsed

import snuggrad as sg
from snuggrad.onnx import load


def test_random_numbers_are_new_on_each_call_and_follow_their_seed(fast_device):
    model = parsed("""() => (float[3] free, float[3] seeded) {
        free = RandomNormal<shape=[3]>() seeded = RandomUniform<shape=[3], seed=1.5>() }""")

    def two_calls(seed):
        sg.random.seed(seed)
        net = load(model)
        return np.array([[x.numpy() for x in net().values()] for _ in range(2)])

    first, again, other = two_calls(0), two_calls(0), two_calls(1)
    assert (first[0] != first[1]).all() and (first == again).all()
    assert (first[:, 0] != other[:, 0]).all() and (first[:, 1] == other[:, 1]).all()


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>(p)", 2, 3),
        ("RandomUniformLike<low=1.0, high=4.0>(p)", 2.5, 0.75**0.5),
        ("Bernoulli(p)", 0.2, 0.4),
        ("Multinomial<sample_size=20000>(logits)", 0.8, 0.4),
    ],
)
def test_distributions(call, mean, deviation):
    weights = {"p": np.full((1, 20000), 0.2, "f"), "logits": np.log(np.float32([[1, 4]]))}
    model = parsed(f"() => (float[1, n] y) {{ x = {call} y = Cast<to=1>(x) }}", **weights)
    y = load(model, device="reference")()["y"].numpy()
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), rel=0.05)


@pytest.mark.parametrize("n", [7, 20, 600, 521, 2 * 521, 4096])
def test_transforms_of_any_length(n):
    model = parsed(
        """(float[2, n, 2] z, float[2, n, 1] x) => (float[] a, float[] b, float[] c, float[] d) {
        a = DFT(z) b = DFT<inverse=1>(z) c = DFT<onesided=1>(x)
        d = DFT<inverse=1, onesided=1>(c, n) }""",
        20,
        n=np.array(n),
    )
    z, x = normal(2, n, 2), normal(2, n, 1)
    *spectra, back = (y.numpy() for y in load(model, device="reference")(z, x).values())
    wanted = np.fft.fft(z @ [1, 1j]), np.fft.ifft(z @ [1, 1j]), np.fft.rfft(x[..., 0])
    for got, spectrum in zip(spectra, wanted, strict=True):
        np.testing.assert_allclose(got @ [1, 1j], spectrum, atol=1e-5 * abs(spectrum).max())
    np.testing.assert_allclose(back, x, atol=1e-5)


def test_one_program_transforms_signals_of_any_length(fast_device):
    model = parsed(
        """(float[1, n, 1] x) => (float[1, f, 11, 2] y) {
        padded = Pad(x, pads) window = HannWindow(size) y = STFT(padded, step, window) }""",
        size=np.array(20),
        step=np.array(5),
        pads=np.array([0, 10, 0, 0, 10, 0]),
    )
    net = load(model, dims={"n": 100})
    for n in 3, 64:
        assert_matches(net, model, x=normal(1, n, 1))


def test_a_negative_real_bin_has_the_phase_pi_as_pytorch_exports_it(fast_device):
    text = "(float[1, n, 1] x) => (float[1, f, 11, 2] y) { y = STFT(x, step, , size) }"
    net = load(parsed(text, size=np.array(20), step=np.array(5)), dims={"n": 100})
    real, imag = net(normal(1, 100, 1))["y"].numpy()[0, :, [0, 10]].T
    assert (real < 0).any() and ((imag > 0) == (real < 0)).all() and abs(imag).max() < 1e-10
    with pytest.raises(sg.SnuggradError, match="do not fit a signal of 19"):
        net(normal(1, 19, 1))
