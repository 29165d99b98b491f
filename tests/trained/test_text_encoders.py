"""T5 on the trained t5-small, and Qwen's decoder layers on the trained SmolLM2, on the CPU kernels."""

import pytest
import torch
import transformers
from support import downloads
from support.running import LIMITS, relative_error
from support.text_encoders import encoded

from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.qwen import QwenEncoder, checked_qwen, qwen_config, qwen_names
from impasto.families.common.t5 import T5Encoder, checked_t5, t5_config
from impasto.families.common.text_encoders import find_text_encoders
from impasto.families.common.tokens import read_vocabulary
from impasto.pipeline.devices import open_backend
from impasto.text.vocabulary import QWEN_VOCABULARY

PROMPT = ' A (red:1.2) fox,  {"colour": "#ff8800"}\n猫 in the snow. '


@pytest.fixture(scope="module")
def backend():
    yield (backend := open_backend("cpu"))
    backend.close()


def downloaded(repository):
    try:
        return downloads.downloaded(repository)
    except downloads.NotDownloadedError as error:
        pytest.skip(str(error))


@torch.no_grad()
def test_t5_small_with_the_packaged_vocabulary(backend):
    folder = downloaded("google-t5/t5-small")
    ((_, config, tensors),) = find_text_encoders(folder_tensors(folder))
    assert config == t5_config(JsonConfig(folder / "config.json"))
    encoder = T5Encoder(config, 256)
    got = encoded(backend, encoder, checked_t5(config, tensors).tensors, encoder.tokenize(PROMPT)).hidden
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(PROMPT, padding="max_length", max_length=256, return_tensors="pt").input_ids
    want = transformers.T5EncoderModel.from_pretrained(folder)(ids).last_hidden_state[0]
    assert relative_error(got, want) < LIMITS["f32"]


@torch.no_grad()
def test_smollm2_with_its_own_tokenizer_and_template(backend):
    folder, states = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), (9, 29, 30)
    encoder = QwenEncoder(qwen_config(JsonConfig(folder / "config.json")), states)
    tensors = checked_qwen(encoder.config, qwen_names(folder_tensors(folder)), states).tensors
    prompt = encoder.tokenize(PROMPT, read_vocabulary(folder, QWEN_VOCABULARY), thinking=True)
    got = encoded(backend, encoder, tensors, prompt).hidden.reshape(prompt.rows, len(states), -1)
    given = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    want = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)(**given, output_hidden_states=True)
    for index, state in enumerate(states):
        for rows in (slice(0, 1), slice(1, None)):  # the first token's huge activations would hide the others' errors
            assert relative_error(got[rows, index], want.hidden_states[state][0, rows]) < LIMITS["f32"]
