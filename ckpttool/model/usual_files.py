"""The names that a published model's files usually have, for a folder that cannot be listed."""

USUAL_WEIGHTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "adapter_model.safetensors", "diffusion_pytorch_model.safetensors",
)  # fmt: skip
USUAL_OTHERS = (
    "config.json", "adapter_config.json", "generation_config.json", "preprocessor_config.json", "tokenizer.json",
    "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt",
    "chat_template.jinja", "trainer_state.json", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth",
)  # fmt: skip
