"""What transformers computes, one row at a time."""

from typing import NamedTuple

import numpy as np
import torch

THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif enable_thinking %}<think>\n{% endif %}"
)


class Reference(NamedTuple):
    folder: object
    model: object
    tokenizer: object

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat(self, messages, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]

    @torch.no_grad()
    def logprobs(self, prompt, output):
        """[output, vocabulary]"""
        return self.model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(1).numpy()

    def chosen(self, prompt, output):
        return self.logprobs(prompt, output)[range(len(output)), output]

    @torch.no_grad()
    def states(self, prompt):
        return self.model.model(torch.tensor([prompt])).last_hidden_state[0].numpy()

    def generate(self, prompt, **options):
        ids = torch.tensor([prompt])
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        return output[0, len(prompt) :].tolist()


def ids_of(row):
    return np.frombuffer(row.tokens, np.int32).tolist()
