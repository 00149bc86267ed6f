"""A language model, quantised each way: its size, its perplexity on a passage, and a sentence that it writes.

    python examples/quantized_model.py [--model NAME_OR_FOLDER] [--device cuda]

It needs torch and transformers. The model runs in bfloat16 on a GPU, and in float32 on the CPU. Its embedding
is tied to its last layer, and is not quantised.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jointmatrix.torch import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In one sentence, why is the sky blue?"
PASSAGE = (
    "A river begins where rain and melted snow collect on high ground. Small streams run downhill and join "
    "one another, and the water cuts a narrow valley into the rock. As the land becomes flatter, the river "
    "slows down and starts to bend from side to side. It wears away the outside of each bend, where the "
    "current is fastest, and drops sand and gravel on the inside. Over many years the bends grow so large "
    "that the river breaks through and takes a shorter path, leaving a curved lake behind. When it floods, "
    "it spreads fine mud over the fields on either bank, which is why people have farmed beside rivers for "
    "thousands of years. Near the sea the water moves too slowly to carry its load any further. The mud "
    "settles, the channel splits into many branches, and new land is formed. Some of the largest cities in "
    "the world stand on such ground, only a few metres above the tide."
)


def megabytes(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers())) / 1e6


@torch.no_grad()
def main(model=MODEL, device="cpu", schemes=(None, "int8", "float8", "int4"), new_tokens=40):
    source, dtype = model, torch.float32 if device == "cpu" else torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(source)
    passage = tokenizer(PASSAGE, return_tensors="pt").input_ids.to(device)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    print(f"{source} on {device}, {passage.numel()} tokens. {QUESTION}")
    perplexities = {}
    for scheme in schemes:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)
        blocks = convert(model.model.layers, quantize=scheme)
        convert(model)
        perplexities[scheme] = model(passage, labels=passage).loss.exp().item()
        answer = model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False)
        text = tokenizer.decode(answer[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        print(
            f"{scheme or str(dtype).removeprefix('torch.'):9}{megabytes(model):4.0f} MB "
            f"({megabytes(blocks):3.0f} in its blocks), perplexity {perplexities[scheme]:5.2f}: {text!r}",
            flush=True,
        )
    return perplexities


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    main(**vars(parser.parse_args()))
