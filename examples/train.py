"""An ordinary training script: a text classifier, on random data. It knows nothing of accel-runner."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS, WIDTH, CLASSES, SAMPLES = 30_000, 256, 4, 1600


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, words):
        return self.head(self.encoder(self.embedding(words)).mean(dim=1))


data = TensorDataset(torch.randint(WORDS, (SAMPLES, 32)), torch.randint(CLASSES, (SAMPLES,)))
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for words, labels in DataLoader(data, batch_size=16, shuffle=True):
    loss = nn.functional.cross_entropy(model(words), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"last loss: {loss.item():.3f}")
