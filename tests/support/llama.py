"""A real OpenAI-compatible server with a tiny real model: llama.cpp and SmolLM2-135M-Instruct.

Run as a module, it downloads the model's weights and writes them in llama.cpp's format.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from tests.support.process import Process, free_port
from tests.support.programs import CACHE, missing, program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = CACHE / "models" / "smollm2.gguf"


class LlamaServer(Process):
    def __init__(self, directory, api_key):
        if not WEIGHTS.exists():
            missing(MODEL, "run `make test` where huggingface.co can be reached")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/v1"
        command = [program("llama-server"), "--model", WEIGHTS, "--host", "127.0.0.1", "--port", port]
        command += ["--api-key", api_key, "--threads", 1, "--parallel", 2, "--ctx-size", 2048, "--offline"]
        super().__init__(command, directory / "llama.log", env={"OMP_NUM_THREADS": "1"})

    def ready(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False


def convert(folder, path):
    """llama.cpp's own converter needs PyTorch, which is several gigabytes."""
    import gguf
    import numpy as np

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    with gguf.utility.SafetensorsLocal(folder / "model.safetensors") as tensors:
        for name, tensor in tensors.items():
            raw = np.asarray(tensor.mmap_bytes())
            values = gguf.dequantize(raw, gguf.GGMLQuantizationType[tensor.dtype]).reshape(tensor.shape)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # The rotary embedding pairs a head's two halves in one format, and neighbours in the other.
                values = (
                    values.reshape(-1, 2, half_head, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
                )
            kind = gguf.GGMLQuantizationType["Q8_0" if values.ndim == 2 else "F32"]
            writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    WEIGHTS.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=WEIGHTS.parent) as scratch:
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            hf_hub_download(MODEL, file, local_dir=scratch)
        convert(Path(scratch), Path(scratch) / WEIGHTS.name)
        (Path(scratch) / WEIGHTS.name).replace(WEIGHTS)
