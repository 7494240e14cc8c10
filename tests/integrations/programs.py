"""Generates functions around a softmax or a loss, with their inputs, from a seed."""

import random

import torch
import torch.nn.functional as F

from tests.integrations.graphs import INF

DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]


class Program:
    """The source of a function of `x`, which is run as it grows to learn what may come next."""

    def __init__(self, seed, sizes=(1, 2, 3, 3, 4, 5), ranks=(1, 4)):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.grad = self.random.random() < 0.5
        self.lines, self.inputs, self.eps = [], {}, 0
        self.scope = {"torch": torch, "F": F, "INF": INF, "seen": []}
        shape = [self.random.choice(sizes) for _ in range(self.random.randint(*ranks))]
        self.scope["x"] = self.scope[self.tensor(shape, self.random.choice(DTYPES))]
        self.add("x = a0" if self.random.random() < 0.5 else "x = a0.sin()")

    @property
    def x(self):
        return self.scope["x"]

    def add(self, line):
        self.lines.append(line)
        with torch.no_grad():
            exec(line, self.scope)
        self.eps = max(self.eps, torch.finfo(self.x.dtype).eps)

    def tensor(self, shape, dtype):
        """Adds an input with a random layout, and returns its name."""
        values = torch.randn(shape)
        values = values > -0.7 if dtype == torch.bool else values.to(dtype)
        layout = self.random.choice(["contiguous", "contiguous", "permuted", "sliced"])
        if layout == "permuted":
            values = torch.empty_permuted(shape, self.order(len(shape)), dtype=dtype).copy_(values)
        elif layout == "sliced":
            values = torch.stack([values, values], -1)[..., 0]
        name = f"a{len(self.inputs)}"
        self.scope[name] = values.clone()
        self.inputs[name] = values
        if dtype != torch.bool:
            values.requires_grad_(self.grad)
            self.eps = max(self.eps, torch.finfo(dtype).eps)
        return name

    def order(self, rank):
        return self.random.sample(range(rank), rank)

    def mask(self, dtype):
        shape = [self.random.choice([1, size, size]) for size in self.x.shape]
        return self.tensor(shape[self.random.randrange(len(shape)) :], dtype)

    def scale(self):
        factor = self.random.choice([0.125, -0.5, 0.7, 1])
        self.add(self.random.choice([f"x = x * {factor}", f"x = x / {1 / factor}", "x = -x"]))

    def add_mask(self):
        mask = self.mask(self.random.choice([self.x.dtype, self.x.dtype, *DTYPES]))
        self.add(self.random.choice([f"x = x + {mask}", f"x = {mask} + x"]))

    def hide(self):
        mask, fill = self.mask(torch.bool), self.random.choice(["-INF", "-INF", "-3.0"])
        forms = [f"x = x.masked_fill(~{mask}, {fill})", f"x = torch.where({mask}, x, {fill})"]
        self.add(self.random.choice(forms))

    def broadcast_up(self):
        if self.x.ndim < 4:
            self.add(f"x = x + {self.tensor([2] + [1] * self.x.ndim, self.x.dtype)}")

    def cast(self):
        self.add(f"x = x.to({self.random.choice([*DTYPES, self.inputs['a0'].dtype])})")

    def permute(self):
        order = self.order(self.x.ndim)
        self.add(f"x = x.permute({order})")
        return [order.index(dim) for dim in range(len(order))]

    def contiguous(self):
        self.add("x = x.contiguous()")

    def second_user(self):
        self.add("seen.append(x)")

    def write(self):
        """Changes the current tensor or an earlier one."""
        if not self.grad or self.random.random() < 0.5:
            form = self.random.choice(
                ["x *= 0.5", "x.mul_(-1)", "a0.mul_(0.5)", "x[0] = 1", "x += {}"]
            )
            self.add(form.format(self.mask(self.x.dtype)) if "{}" in form else form)

    def steps(self, most, *choices):
        for _ in range(self.random.randint(0, most)):
            self.random.choice(choices)()

    def softmax(self):
        shape, flattens = list(self.x.shape), self.random.random() < 0.25
        if flattens:
            self.add(f"x = x.flatten({self.random.randrange(len(shape))})")
        dim = self.random.choice([-1, -1, self.random.randrange(-self.x.ndim, self.x.ndim)])
        dtype = self.random.choice([None] * 8 + DTYPES)
        name = self.random.choice(["softmax", "log_softmax"])
        self.add(f"x = F.{name}(x, {dim}, dtype={dtype})")
        if flattens:
            self.add(f"x = x.reshape({shape})")

    def cross_entropy(self):
        dim = min(1, self.x.ndim - 1)
        target = f"a{len(self.inputs)}"
        self.inputs[target] = self.scope[target] = torch.rand(self.x.shape).argmax(dim)
        options = f"{target}, reduction={self.random.choice(['none', 'sum', 'mean'])!r}"
        forms = [f"F.cross_entropy(x, {options})", f"F.nll_loss(x.log_softmax({dim}), {options})"]
        self.add(f"x = {self.random.choice(forms)}")

    def product(self):
        """Multiplies by a square matrix, which makes a temporary that Inductor may overwrite."""
        self.add(f"x = x @ {self.tensor([self.x.shape[-1]] * 2, self.x.dtype)}")

    def head(self):
        """A product that is far larger than anything before it, as a language model ends."""
        weight = self.tensor([self.x.shape[-1], 16 * self.x.shape[-1]], self.x.dtype)
        self.add(f"x = x @ {weight}")
        if self.random.random() < 0.5:
            self.add("seen.append(x.detach()); x = x.square().mean()")

    def function(self):
        body = "\n    ".join(["seen = []", *self.lines, "return x, seen"])
        source = f"def function({', '.join(self.inputs)}):\n    {body}"
        print(source)  # shown if the test fails
        exec(source, self.scope)
        return self.scope["function"]


def generate(seed, **shapes):
    p = Program(seed, **shapes)
    rare = p.second_user, p.write, p.write, p.broadcast_up, p.permute, p.contiguous
    p.steps(2, p.scale, p.cast, *rare[:3])
    undo = p.permute() if p.random.random() < 0.4 else None
    p.steps(1 if undo else 4, *[p.scale, p.add_mask, p.hide, p.cast] * 2, *rare)
    if p.random.random() < 0.15:
        p.cross_entropy()
        return p
    p.softmax()
    p.steps(1, p.cast, p.cast, p.second_user, p.write, p.permute)
    if undo and len(undo) == p.x.ndim:
        p.add(f"x = x.permute({undo})")
    p.steps(2, p.contiguous, p.contiguous, p.cast, p.scale, p.write)
    if p.x.is_contiguous() and p.random.random() < 0.3:
        p.add("x = x.view(-1)")
    return p


def generate_between_products(seed):
    """A softmax or a loss between what may store its input and its result, at a size that shows."""
    p = Program(seed, sizes=(24, 32, 40), ranks=(2, 3))
    if p.random.random() < 0.7:
        p.add("x = a0")
    has_head = p.random.random() < 0.3
    if has_head or p.random.random() < 0.3:
        p.product()
    p.steps(1, p.second_user, p.second_user, p.cast, p.write)
    undo = p.permute() if p.random.random() < 0.3 else None
    p.steps(2, p.scale, p.add_mask, p.hide, p.cast)
    if p.random.random() < 0.3:
        p.cross_entropy()
        p.steps(1, p.scale)
        return p
    p.softmax()
    if undo:
        p.add(f"x = x.permute({undo})")
    p.steps(1, p.contiguous, p.contiguous, p.cast, p.scale, p.product)
    if has_head:
        p.head()
    return p
