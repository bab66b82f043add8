"""Small pretrained-style encoders, saved by Transformers itself."""

import json
import string

import tokenizers
import torch
import transformers

SHAPE = {"hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
DISTILLED = {"dim": 40, "hidden_dim": 72, "n_layers": 2, "n_heads": 4}


def word_pieces(family):
    letters = string.ascii_lowercase + string.digits + ".,?"
    names = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({name: index for index, name in enumerate(names)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    kinds = tokenizers.processors
    processor = kinds.BertProcessing if family in ("bert", "distilbert") else kinds.RobertaProcessing
    tokenizer.post_processor = processor(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def saved_encoder(folder, family="bert", head="AutoModel", seed=0, window=64, **options):
    tokenizer = word_pieces(family)
    config = transformers.AutoConfig.for_model(
        family,
        **(DISTILLED if family == "distilbert" else SHAPE),
        vocab_size=tokenizer.get_vocab_size(),
        max_position_embeddings=window,
        pad_token_id=1,
        **options,
    )
    torch.manual_seed(seed)
    model = getattr(transformers, head).from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))

    @torch.no_grad()
    def run(*texts):
        encoded = tokenizer.encode(*texts)
        segments = {"token_type_ids": torch.tensor([encoded.type_ids])} if family == "bert" else {}
        return model(torch.tensor([encoded.ids]), **segments), encoded

    return run


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
