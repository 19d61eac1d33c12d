# Owner(s): ["module: functorch"]
from ac_peak_utils import chain, chain_inputs, LIMIT, ROWS, run, WIDTH

import torch
from torch._functorch import config
from torch.testing._internal.common_utils import run_tests, TestCase


class TestPeakLimit(TestCase):
    def test_holds_with_right_gradients(self):
        inputs = chain_inputs()
        peak, expected = run(chain, inputs)
        self.assertGreater(peak, 1.5 * LIMIT)
        for backend in ("aot_eager", "inductor"):
            torch.compiler.reset()
            with config.patch(activation_memory_peak_limit=LIMIT):
                peak, gradients = run(torch.compile(chain, backend=backend), inputs)
            self.assertLessEqual(peak, LIMIT)
            self.assertEqual(gradients, expected, rtol=1e-3, atol=1e-3)

    def test_holds_as_batches_grow(self):
        torch.compiler.reset()
        compiled = torch.compile(chain, backend="aot_eager", dynamic=True)
        with config.patch(activation_memory_peak_limit=LIMIT):
            for rows in (ROWS // 8, ROWS):
                peak = run(compiled, chain_inputs(rows))[0]
                self.assertLessEqual(peak, LIMIT)

    def test_keeps_random_draws(self):
        def noisy(x, *weights):
            for weight in weights:
                x = torch.nn.functional.dropout(x @ weight, 0.2)
            return x.square().sum()

        torch.compiler.reset()
        inputs = chain_inputs()
        with config.patch(activation_memory_peak_limit=LIMIT):
            value = torch.compile(noisy, backend="aot_eager")(*inputs)
        for weight, gradient in zip(inputs[1:], torch.autograd.grad(value, inputs[1:])):
            self.assertEqual((weight * gradient).sum(), 2 * value, rtol=1e-3, atol=0)

    def test_keeps_a_clone_of_an_input_that_changes(self):
        def loss(queue, weight):
            return (weight @ queue.clone()).sin().sum()

        torch.compiler.reset()
        queue, weight = torch.randn(WIDTH, 2048), chain_inputs()[1]
        expected = torch.autograd.grad(loss(queue, weight), weight)
        with config.patch(activation_memory_peak_limit=LIMIT):
            value = torch.compile(loss)(queue, weight)
        queue.data.zero_()
        actual = torch.autograd.grad(value, weight)
        self.assertEqual(actual, expected, rtol=1e-3, atol=1e-2)

    def test_is_off_by_default_and_in_the_cache_key(self):
        self.assertIsNone(config.activation_memory_peak_limit)
        inputs, peaks = chain_inputs(), []
        for limit in (2**30, LIMIT):
            torch.compiler.reset()
            with config.patch(
                activation_memory_peak_limit=limit, enable_autograd_cache=True
            ):
                peaks.append(run(torch.compile(chain), inputs)[0])
        self.assertGreater(peaks[0], LIMIT)
        self.assertLessEqual(peaks[1], LIMIT)

    def test_must_be_a_number_of_bytes(self):
        for limit in (0, 0.5, -1, "1GiB", True):
            torch.compiler.reset()
            with (
                config.patch(activation_memory_peak_limit=limit),
                self.assertRaisesRegex(Exception, "must be a number of bytes"),
            ):
                torch.compile(chain, backend="aot_eager")(*chain_inputs(layers=1))


if __name__ == "__main__":
    run_tests()
