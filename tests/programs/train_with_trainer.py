import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 16))]
arguments = TrainingArguments("trained", max_steps=10**6, gradient_accumulation_steps=2, report_to=[])
Trainer(model=model, args=arguments, train_dataset=data).train()
