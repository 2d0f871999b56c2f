"""How each `model_type` of transformers rotates. A config does not say: only the model's code does.

tests/rope/test_model_types.py runs that code for every served type.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A channel of the first half pairs with one of the second.
HALVES = _names("""
    afmoe apertus apertus1p5_text arcee aria_text bamba beam bitnet chameleon clvp_encoder cohere_asr_v2_decoder
    cohere_asr_v2_encoder csm csm_depth_decoder_model cwm dbrx deepseek_ocr2_encoder deepseek_ocr2_text dia_decoder
    dia_encoder diffllama diffusion_gemma_text doge dory dots1 dots3_note_audio_encoder embedding_gemma2_text
    emu3_text_model esm esmc eurobert evolla exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo flint gemma gemma2
    gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm4_moe glmasr_encoder gpt_neox gpt_neox_japanese gpt_oss
    gradium_phonon_tts granite granite4_vision_text granite_docling_text granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared gte higgs_audio_v2 hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    idefics internlm3 iquestcoder jais2 jetmoe jina_embeddings_v3 kolibri1 kolibri1_1 kyutai_speech_to_text laguna
    lara_mini lasr_encoder lfm2 lfm2_moe lfm3 liquid_codec_decoder liquid_codec_encoder llama mellum mimi mimi_decoder
    mimi_encoder mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral
    mixtral mllama_text_model modernbert modernbert-decoder molmo2_text molmo3_text moshi muse_glimmer_assistant
    muse_glimmer_text muse_spark_text nemotron nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp
    nemotron3_diarization_audio nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe param2moe persimmon phi phi3
    phi4_multimodal phimoe pocket_tts pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder
    pocket_tts_audio_tokenizer_encoder qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_omni_moe_talker_code_predictor
    recurrent_gemma sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 step3p5 t5_gemma_module t5gemma2_decoder
    t5gemma2_text timesfm2_5 ultrabert unlimited_ocr_text vaultgemma voxtral_realtime_encoder voxtral_realtime_text
    zamba2 zaya
""")

# Neighbouring channels pair.
INTERLEAVED = _names("""
    axk2 bailing_hybrid blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher codegen cohere cohere2
    cohere2_moe deepseek_v2 deepseek_v32 dots3_note_text ergo ernie4_5 ernie4_5_moe glm glm4 glm_moe_dsa gptj helium
    hy_v4 llama4_text longcat_flash moonshine moonshine_streaming openai_privacy_filter pe_audio_encoder
    pe_audio_video_encoder pe_video_encoder roformer
""")

# Interleaved unless the config turns `rope_interleave` off.
SWITCHED = _names("""
    axk1 deepseek_v3 glm4_moe_lite mistral4 sarvam_mla youtu
""")

SERVED = HALVES | INTERLEAVED | SWITCHED

# These read `partial_rotary_factor`. The others pay it no heed.
PARTIAL = _names("""
    bamba cohere_asr_v2_decoder diffusion_gemma_text dots3_note_audio_encoder glm glm4 glm4_moe glmasr_encoder gpt_neox
    gpt_neox_japanese laguna mellum mimo_v2_flash minimax_m2 minimax_m3_vl_text moonshine moonshine_streaming nemotron
    nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp nemotron3_diarization_audio param2moe
    persimmon phi phi3 phi4_multimodal qwen3_next recurrent_gemma sarvam_moe solar_open stablelm step3p5 zaya
""")

# Latent attention: a separate part of each head, `qk_rope_head_dim` wide, rotates.
LATENT = _names("""
    axk1 axk2 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite glm_moe_dsa hy_v4
    longcat_flash minicpm3 mistral4 sarvam_mla youtu
""")

# These have settings for each layer type.
BY_LAYER_TYPE = _names("""
    beam diffusion_gemma_text dory dots3_note_text embedding_gemma2_text ergo gemma3_text gemma3n_text gemma4_text
    gemma4_unified_text laguna lfm3 liquid_codec_decoder liquid_codec_encoder mellum mimo_v2_flash modernbert
    modernbert-decoder olmo3 step3p5 t5gemma2_decoder t5gemma2_text ultrabert zaya
""")

# The full-attention layers of these do not rotate, in a model that has a sliding window.
SLIDING_ONLY = _names("afmoe cohere2 exaone4 exaone_moe flint kolibri1 kolibri1_1 lara_mini")

# The full-attention layers of these have heads of `global_head_dim`.
WIDE_GLOBAL_HEADS = _names("diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text")

# These rotate only if a setting has a value: (setting, that value, its default).
ROTATES_IF = {
    "clvp_encoder": ("use_rotary_embedding", True, True),
    "esm": ("position_embedding_type", "rotary", "absolute"),
    "falcon": ("alibi", False, False),
    "granitemoehybrid": ("position_embedding_type", "rope", None),
    "zamba2": ("use_mem_rope", True, False),
}

# A type's own name for a common setting.
SPELLINGS = {
    "dbrx": {"hidden_size": "d_model", "num_attention_heads": "n_heads"},
    "jetmoe": {"head_dim": "kv_channels"},
    "moonshine": {"num_attention_heads": "decoder_num_attention_heads"},
    "zamba2": {"head_dim": "attention_head_dim"},
}

# Where a JSON file leaves the setting out, the config class of these types has a default of its own.
OWN_DEFAULT = {
    "rope_theta": _names("""
        apertus apertus1p5_text bailing_hybrid bitnet blt_global_transformer blt_local_decoder blt_local_encoder cohere
        csm csm_depth_decoder_model cwm emu3_text_model ernie4_5 ernie4_5_moe evolla exaone flex_olmo gpt_oss gte helium
        higgs_audio_v2 hy_v3 jina_embeddings_v3 lfm2 lfm2_moe llama4_text longcat_flash minicpm5_moe minimax minimax_m2
        minimax_m3_vl_text ministral3 mistral4 mixtral mllama_text_model molmo3_text muse_glimmer_assistant
        muse_spark_text nomic_bert olmo3 openai_privacy_filter param2moe pe_audio_encoder pe_audio_video_encoder
        pe_video_encoder phimoe sarvam_moe smollm3 solar_open
    """),
    "head_dim": _names("""
        afmoe beam cohere2_moe cohere_asr_v2_decoder cwm dia_decoder dia_encoder diffusion_gemma_text dory
        dots3_note_audio_encoder embedding_gemma2_text ernie4_5 flint gemma gemma2 gemma3_text gemma3n_text gemma4_text
        gemma4_unified_text glm glm4 gpt_oss gradium_phonon_tts helium higgs_audio_v2 hrm_text hy_v3 internlm3
        iquestcoder jetmoe kolibri1 kolibri1_1 lara_mini lfm3 liquid_codec_decoder liquid_codec_encoder llama4_text
        mellum minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 molmo2_text molmo3_text muse_glimmer_assistant
        muse_glimmer_text muse_spark_text openai_privacy_filter param2moe pe_audio_encoder pe_audio_video_encoder
        pe_video_encoder pocket_tts qwen3 qwen3_next qwen3_omni_moe_talker_code_predictor sarvam_moe seed_oss solar_open
        step3p5 t5_gemma_module t5gemma2_decoder t5gemma2_text timesfm2_5 vaultgemma voxtral_realtime_encoder zamba2
        zaya
    """),
    "partial_rotary_factor": _names("""
        bamba dots3_note_audio_encoder glm glm4 glm4_moe glmasr_encoder gpt_neox mimo_v2_flash moonshine
        moonshine_streaming nemotron nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp persimmon
        phi qwen3_next recurrent_gemma stablelm
    """),
}

# What each type does that no `RotaryEmbedding` can.
REFUSED = {
    "gives each token a position on several axes": _names("""
        cohere_compass_text cosmos3_edge_text ernie4_5_vl_moe_text esmfold2 glm4v_moe_text glm4v_text glm_image_text
        glm_ocr_text hunyuan_vl_text hy_v4_vl_text musicflamingo neomme paddleocr_vl_text qwen2_5_omni_talker
        qwen2_5_omni_text qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3_5_moe_text qwen3_5_text
        qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text qwen4_moe_text
        qwen4_text
    """),
    "rotates by positions in an image": _names("""
        cohere_compass_vision dinov3_vit dots3_note_vision_encoder edgetam_video efficientloftr eomt_dinov3
        ernie4_5_vl_moe_vision exaone4_5_vision gemma4_vision glm4v_moe_vision glm4v_vision glm5_next_vision
        glm_ocr_vision inkling2_vision kimi_k25_vision lfm3_vl_vision lightglue llama4_vision_model
        llava_onevision1_5_vision minimax_m3_vl_vision mlcd mlcd_vision_model molmo3 muse_glimmer_vision
        muse_spark_vision ovis2_5_vision paddleocr_vl_vision pixtral qwen2_5_omni_vision_encoder qwen2_5_vl_vision
        qwen2_vl_vision qwen3_5_moe_vision qwen3_5_vision qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision
        qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision sam2_video sam3_tracker_video sam3_vit_model
        sapiens2 step3p5_vision video_llama_3_vision vjepa2
    """),
    "rotates in the opposite direction": _names("nanochat"),
    "rotates the last channels of each head": _names("deepseek_v4"),
    "learns its frequencies": _names("mistral_large4_text"),
    "rotates by the index of the head": _names("neucodec xcodec2"),
    "rotates only its first head": _names("qwen2_5_omni_dit"),
    "rotates before it projects queries and keys": _names("seamless_m4t wav2vec2-bert wav2vec2-conformer"),
    "has other settings in the config of each of its parts": _names("blt"),
}
