"""Our Trainer against transformers' own."""

import copy
import dataclasses
import functools
import importlib
import inspect
import pickle
from unittest import mock

import numpy as np
import pytest

import snuggrad as sg
from snuggrad.core.errors import InputError

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """They take seconds to import, so a run without --peers does not."""
    global torch, transformers, support, Trainer
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    support = importlib.import_module("trainers")
    Trainer = support.Trainer


@pytest.fixture
def traces():
    from snuggrad.transformers import tracing

    with mock.patch.object(tracing, "exported_graph", wraps=tracing.exported_graph) as counted:
        yield counted


def accuracy(prediction):
    counts = prediction.label_ids != -100
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids)[counts].mean()}


def callback(**methods):
    return type("Callback", (transformers.TrainerCallback,), methods)()


@pytest.mark.filterwarnings("ignore:.*_checkpointing has no effect")
def test_a_language_model_follows_pytorch_with_one_program_for_all_lengths(
    tmp_path, capsys, traces
):
    ours, theirs = support.compared(
        tmp_path,
        model=support.llama,
        data=(support.sentences(14, 0, shortest=3), support.sentences(10, 1, shortest=3)),
        given=lambda: {"compute_metrics": accuracy},
        gradient_accumulation_steps=3,  # so an epoch ends on a shorter step
        lr_scheduler_type="cosine",
        warmup_steps=1,
        activation_checkpointing=True,
        eval_strategy="epoch",
        save_strategy="epoch",
    )
    printed = capsys.readouterr().out
    assert printed.count("one batch") == 1 and "input_ids of shape (up to 4, up to 16)" in printed
    assert ours.model.lm_head.weight is ours.model.model.embed_tokens.weight
    compiled, data = sg.counters().compiles, support.sentences(10, 2, shortest=3)
    predictions = [run.predict(data).predictions for run in (ours, theirs)]
    np.testing.assert_allclose(*predictions, atol=1e-3)
    assert sg.counters().compiles == compiled and traces.call_count == 2


def test_lora_follows_pytorch_and_resumes(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        return peft.get_peft_model(support.Tagger(), peft.LoraConfig(r=2, target_modules=["head"]))

    ours, theirs = support.compared(tmp_path, model=adapted, save_strategy="steps", save_steps=3)
    for run in (ours, theirs):
        run.train(f"{ours.args.output_dir}/checkpoint-3")
    support.assert_follows(ours, theirs)


@pytest.mark.parametrize(
    "options", [{}, {"optim": "sgd", "optim_args": "momentum=0.9,dampening=0.5"}], ids=str
)
def test_each_trainer_resumes_the_checkpoints_of_the_other(tmp_path, options):
    options = options | {"save_strategy": "steps", "save_steps": 3}
    ours, theirs = support.compared(tmp_path, **options)
    resumed = support.trainer(transformers.Trainer, tmp_path, **options)
    resumed.train(f"{ours.args.output_dir}/checkpoint-3")
    ours.train(f"{theirs.args.output_dir}/checkpoint-6")
    support.assert_follows(resumed, theirs)
    support.assert_follows(ours, theirs)
    state = copy.deepcopy(ours.optimizer.state_dict()["state"])
    for number, entries in theirs.optimizer.state_dict()["state"].items():
        torch.testing.assert_close({k: state[number][k] for k in entries}, entries)


def test_a_run_with_dropout_and_8_bit_moments_resumes_bit_for_bit(tmp_path):
    options = {"optim": "adamw_bnb_8bit", "save_strategy": "steps", "save_steps": 3}
    model = functools.partial(support.Tagger, dropout=0.5)
    run = support.trainer(Trainer, tmp_path, model, **options)
    run.train()
    losses, weights = support.logged(run, "loss"), copy.deepcopy(run.model.state_dict())
    run.train(str(tmp_path / "checkpoint-3"))
    assert support.logged(run, "loss") == losses
    torch.testing.assert_close(run.model.state_dict(), weights, rtol=0, atol=0)


def test_the_best_model_is_loaded_and_a_plateau_lowers_the_rate(tmp_path):
    ours, _ = support.compared(
        tmp_path,
        num_train_epochs=3,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        greater_is_better=True,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "mode": "max"},
        max_grad_norm=0,
    )
    assert ours.model.calls == 4 and len({*support.logged(ours, "learning_rate")}) == 2


def test_a_loss_of_ones_own_is_traced_again_when_what_it_reads_changes(tmp_path, traces):
    class Distilling:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True)
            with torch.no_grad():
                wanted = self.teacher(inputs["input_ids"])
            error = (self.weights * (outputs["logits"] - wanted)).square().mean()
            return loss + (self.state.num_train_epochs + self.share) * error

        def change(self, args, state, control, **_):
            self.share = int(state.global_step >= 3)
            if state.global_step == 6:
                self.weights.mul_(2)

        def train(self):
            self.teacher = torch.nn.Embedding(support.VOCABULARY, support.VOCABULARY)
            self.share, self.weights = 0, torch.rand(support.VOCABULARY)
            self.add_callback(callback(on_step_end=self.change))
            super().train()

    support.compared(tmp_path, Distilling)
    assert traces.call_count == 3


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_callbacks_read_and_change_weights_and_gradients(tmp_path):
    seen = []

    def before(self, args, state, control, model, optimizer, **_):
        if state.global_step == 2:
            return optimizer.zero_grad()
        seen.append(model.head.weight.grad.norm().item())
        model.head.bias.grad = -model.head.bias.grad
        if model.table.weight.requires_grad:
            model.table.weight.grad.mul_(state.global_step % 2)

    def after(self, args, state, control, model, **_):
        if state.global_step != 2:
            seen.append(model.head.bias.grad.norm().item())

    def end(self, args, state, control, model, **_):
        assert model.head.bias.grad is None
        seen.append(torch.tensor(model.head.bias).norm().item())
        seen.append(copy.deepcopy(model).table.weight.norm().item())
        model.head.weight.data.mul_(0.9)
        model.table.requires_grad_(state.global_step < 5)

    own = callback(on_pre_optimizer_step=before, on_optimizer_step=after, on_step_end=end)
    support.compared(tmp_path, given=lambda: {"callbacks": [own]})
    np.testing.assert_allclose(*np.split(np.array(seen), 2), 1e-4)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x + 0,
        lambda x: torch.empty(2, 3).copy_(x),
        lambda x: torch.stack(tensors=[x])[0],
        lambda x: torch._foreach_mul([x], 1)[0],
        lambda x: torch.from_dlpack(x),
        lambda x: np.array(x),
        lambda x: x.tolist(),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_a_weight_that_snuggrad_has_taken_comes_back_when_it_is_read(read):
    from snuggrad.transformers.weights import Link

    wanted = [[1, 2, 3], [4, 5, 6]]
    x = torch.nn.Parameter(torch.zeros(2, 3), requires_grad=False)
    (link := Link("x", x, sg.zeros((2, 3)))).take()
    link.ours += sg.asarray(wanted)
    assert (x.shape, x.numel(), x.grad) == ((2, 3), 6, None) and link.is_taken
    assert torch.as_tensor(read(x)).tolist() == wanted and type(x) is torch.nn.Parameter


def test_bf16_follows_pytorchs_autocast(tmp_path):
    ours, _ = support.compared(tmp_path, tolerance=5e-3, bf16=True, max_steps=3)
    plain = support.trainer(transformers.Trainer, tmp_path, max_steps=3)
    plain.train()
    assert abs(support.logged(ours, "loss")[0] - support.logged(plain, "loss")[0]) > 1e-5


def test_fp16_skips_a_step_that_overflows(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return 1000 * outputs["logits"].square().mean()

    given = {"compute_loss_func": loss}
    run = support.trainer(
        Trainer, tmp_path, given=given, fp16=True, max_steps=12, save_strategy="epoch"
    )
    run.train()
    is_skipped = ~np.isfinite(support.logged(run, "grad_norm"))
    assert is_skipped[0] and run.lr_scheduler.last_epoch == (~is_skipped).sum() > 0
    assert torch.load(tmp_path / "checkpoint-12" / "scaler.pt")["scale"] == 2.0 ** (
        16 - is_skipped.sum()
    )
    assert all(x.isfinite().all() for x in run.model.parameters())


def test_the_model_holds_no_copy_while_it_trains_and_has_its_weights_after_ctrl_c(tmp_path):
    held = []

    def end(self, args, state, control, model, **_):
        if state.global_step == 2:
            with torch._C.DisableTorchFunctionSubclass():
                held.append(model.table.weight.untyped_storage().nbytes())
            raise KeyboardInterrupt

    given = {"callbacks": [callback(on_step_end=end)]}
    runs = [support.trainer(x, tmp_path, given=given) for x in (Trainer, transformers.Trainer)]
    for run in runs:
        with pytest.raises(KeyboardInterrupt):
            run.train()
    assert held == [4, 1024]
    support.assert_follows(*runs)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_budget_holds_for_the_whole_run(tmp_path, capsys, accumulation):
    def model():  # 13 MB with Adam's moments
        made = support.Tagger(512)
        layers = (torch.nn.Linear(512, 512, bias=False) for _ in range(4))
        made.table = torch.nn.Sequential(made.table, *layers)
        return made

    options = {"model": model, "max_steps": 3, "learning_rate": 1e-4, "eval_strategy": "steps"}
    options |= {"save_strategy": "steps", "save_steps": 2}
    options |= {"gradient_accumulation_steps": accumulation}
    ours = support.trainer(Trainer, tmp_path, given={"memory": "4MB"}, **options)
    theirs = support.trainer(transformers.Trainer, tmp_path / "theirs", **options)
    sg.memory.release_cache()
    before = sg.memory.stats()
    with sg.config(deterministic=True):  # or measuring the machine would count
        sg.memory.reset_peak()
        ours.train()
    assert sg.memory.stats().peak_bytes - before.used_bytes <= 4e6
    assert sg.memory.stats().limit_bytes == before.limit_bytes
    assert "on disk" in capsys.readouterr().out
    theirs.train()
    support.assert_follows(ours, theirs)


def test_a_budget_that_cannot_be_met_leaves_the_model_as_it_was(tmp_path):
    run = support.trainer(Trainer, tmp_path, given={"memory": 1000, "offload": False})
    address = run.model.head.weight.data_ptr()
    with pytest.raises(sg.OutOfMemoryError, match="does not fit in a budget of 1"):
        run.train()
    assert run.model.head.weight.data_ptr() == address


def test_a_longer_batch_than_was_foreseen_gets_a_new_program(tmp_path, capsys):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": [1 + n] * (n + 3)} for n in range(24))

    support.compared(tmp_path, data=[Stream()], max_steps=6)
    assert capsys.readouterr().out.count("Peak") == 3  # 6 tokens, up to 16, and up to 32


def test_a_model_on_meta_is_planned_for_another_machine(tmp_path):
    def model():
        with torch.device("meta"):
            return support.Tagger(1 << 21)

    plan = support.trainer(Trainer, tmp_path, model, given={"memory": "1GB"}).plan("h100")
    assert plan.fits and plan.peak_bytes <= 1e9 < plan.host_bytes


def test_every_option_is_accounted_for():
    from snuggrad.transformers import arguments

    names = {x.name for x in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    listed = [*arguments.HONOURED, *arguments.REPLACED, *arguments.REFUSED]
    assert sorted(listed) == sorted(names)
    assert {*inspect.signature(transformers.Trainer.__init__).parameters} == arguments.CONSTRUCTOR
    assert all(hasattr(transformers.Trainer, name) for name in arguments.SEALED)


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    options = {"neftune_noise_alpha": 5, "optim": "adafactor", "auto_find_batch_size": True}
    with pytest.raises(InputError) as refusal:
        support.trainer(Trainer, tmp_path, **options)
    assert all(name in str(refusal.value) for name in options)

    later = dataclasses.make_dataclass(
        "Later", [("new", int, 0)], bases=(transformers.TrainingArguments,)
    )
    Trainer(support.Tagger(), later(tmp_path, new=1))  # a script's own field
    later.__module__ = "transformers.training_args"
    Trainer(support.Tagger(), later(tmp_path))
    with pytest.raises(InputError, match="new: this version"):
        Trainer(support.Tagger(), later(tmp_path, new=1))

    with pytest.warns(UserWarning, match="torch_compile has no effect"):
        support.trainer(Trainer, tmp_path, torch_compile=True)
    with pytest.raises(InputError, match=r"Own\.training_step"):
        support.trainer(type("Own", (Trainer,), {"training_step": print}), tmp_path)
    with pytest.raises(InputError, match="Adagrad"):
        given = {"optimizer_cls_and_kwargs": (torch.optim.Adagrad, {})}
        support.trainer(Trainer, tmp_path, given=given)


def test_a_loss_that_keeps_python_state_is_refused(tmp_path):
    class Counting(Trainer):
        count = 0

        def compute_loss(self, *args, **kwargs):
            self.count += 1
            return super().compute_loss(*args, **kwargs)

    run = support.trainer(Counting, tmp_path)
    with pytest.raises(InputError, match="changes the Trainer's count"):
        run.train()
    assert run.count == 0


def test_a_hook_that_collects_activations_is_refused(tmp_path):
    run, seen = support.trainer(Trainer, tmp_path), []
    run.model.table.register_forward_hook(lambda _, inputs, output: seen.append(output))
    with pytest.raises(InputError, match=r"hook on model\.table stores"):
        run.evaluate()


def test_a_trained_parameter_outside_the_model_is_refused(tmp_path):
    run = support.trainer(Trainer, tmp_path)
    run.projection = torch.nn.Linear(2, 2)
    run.optimizer = torch.optim.SGD([*run.model.parameters(), run.projection.weight])
    with pytest.raises(InputError, match="not the model's"):
        run.train()


def test_whatever_a_step_can_read_is_watched():
    from snuggrad.transformers.guards import described, of_module

    class Loss:
        def compute(self):
            return self.share

    loss, options = Loss(), {"share": 0}
    model = support.Tagger()
    model.nested = {"loss": options}
    hooked = torch.nn.Identity()
    hooked.register_forward_hook(lambda _, inputs, output: output * options["share"])

    class Closed(torch.nn.Module):
        def forward(self, x):
            return x * options["share"]

    closed = Closed()
    functions = loss.compute, functools.partial(print, options), lambda x=options: x

    def look():
        return [*map(described, functions), *map(of_module, (model, hooked, closed))]

    before = look()
    assert before == look()
    loss.share = options["share"] = 1
    assert all(old != new for old, new in zip(before, look(), strict=True))
    before = of_module(model)
    model.head.weight.register_hook(torch.neg)
    assert before != of_module(model)
    assert described(lambda x: x + 1) != described(lambda x: x - 1), "which may have one address"


def test_a_write_through_data_to_a_tensor_of_the_loss_is_seen(tmp_path):
    def given():
        teacher = torch.nn.Linear(support.VOCABULARY, 1)
        teacher.weight.data, teacher.bias.data = torch.ones_like(teacher.weight), torch.ones(1)

        def loss(outputs, labels, num_items_in_batch):
            return teacher(outputs["logits"]).square().mean()

        def end(self, args, state, control, **_):
            if state.global_step == 1:
                teacher.weight.data.mul_(0.5)
            else:
                teacher.bias.data = teacher.bias.data + 1

        return {"compute_loss_func": loss, "callbacks": [callback(on_step_end=end)]}

    support.compared(tmp_path, given=given, max_steps=3)
