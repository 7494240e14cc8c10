"""Train a model that knows nothing of this package on its kernels, with no compiler."""

import torch

import torch_softmax_ext as ext

torch.manual_seed(0)
model = torch.nn.Linear(32, 1000)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
features, labels = torch.randn(64, 32), torch.randint(1000, (64,))

with ext.override(), torch.profiler.profile() as profile:
    for step in range(5):
        loss = torch.nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()  # inside the block, so that it is served too
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")

for event in profile.key_averages():
    if event.key.startswith("softmax_ext::"):
        print(f"{event.key} ran {event.count} times")
