"""Every flag acts; one that cannot is named in a warning; a combination that cannot work is refused."""

import functools
import re
from dataclasses import fields

import pytest
import torch
from dragon_support import SHORT, config, tokens, train, weights

import train_dragon as dragon
from common.console import UserError
from common.flags import RunFlags
from data.flags import TextFlags
from support import curve

# A set-up, and changes that must each alter its losses or its trained weights.
CHANGES = {
    "--layers_config w": """
        d_model=32 n_heads=2 head_dim=16 layers_config=t expand_factor=3 n_kv_heads=1 rope_type=p-rope rope_theta=50
        eps_rmsnorm=0.1 mlp_expand=2.5 intermediate_size=24 gate_attn normalization_type=seednorm no_mixer_gn
        no_final_norm mlp_type=gated tie_lm_head vwn reduce_lm_head=8 use_value_embedding layers_ve_config=1
        layers_stem_config=1 ddl_type=vdim1 ngram_embeddings geodesic_update geo_loss_coeff=1 normalize_lm_head
        normalize_embeddings normalize_embeddings_ngpt logits_scaling_ngpt cosnet prores xsa moe layers_mlp_config=m
        swa_window_size=3 softcap_attn=1 no_qk_norm token_shift_attn token_conv1d_attn seed=1 optim=muon batch_size=2
        total_iterations=3 learning_rate=0.1 weight_decay=1 adam_beta1=0.5 adam_beta2=0.5 adam_eps=0.01 warmup_iters=2
        warmdown_iters=3 grad_norm_clip=0 init_std=0.1 init_gpt2 patch_level_training use_uscaling use_completed_p
        learning_rate_scalar=0.1 learning_rate_embed=0.1 learning_rate_head=0.1 vocab_size=300 sequence_length=12
        slw_window=2 preset=cpu precision=bf16 precision=fp16""",
    "--layers_config ww": "layer_norm_scaling mlp_linking",
    "--layers_config w --warmdown_iters 3": "warmdown_type=cosine warmdown_type=1-sqrt",
    "--layers_config w --bos_id 37": "intra_doc_masking",
    "--layers_config w --intra_doc_masking": "bos_id=37",
    "--layers_config w --mlp_type fan": "fan_periodic_ratio=0.5",
    "--layers_config w --patch_level_training": "patch_level_training_size=2",
    "--layers_config w --weight_decay 1": "wd_emb zero_centered_gamma",
    "--layers_config w --weight_decay 1 --normalization_type seednorm": "no_seednorm_wd seednorm_type=2",
    "--layers_config w --normalization_type seednorm --seednorm_type 3": "seednorm_rank=2 seednorm_type=4",
    "--layers_config w --weight_decay 1 --vwn": "vwn_m=1 vwn_n=4 no_vwn_dynamic vwn_wd_alpha_beta",
    "--layers_config w --weight_decay 1 --ngram_embeddings": """
        ngram_embeddings_neighbor=2 ngram_embeddings_channels=2 ngram_embeddings_ratio=2 wd_ngram""",
    "--layers_config w --geo_loss_coeff 1": "geo_loss_warmup_iters=2 geo_loss_offset_iters=2 geo_loss_decay_iters=2",
    "--layers_config w --cosnet --prores": "cosnet_rank=4 prores_warmup_iters=2",
    "--layers_config w --moe": """
        moe_router_type=dragon moe_num_routed_experts=3 moe_num_active_experts=2 moe_routed_scaling_factor=1
        moe_routed_intermediate_size=8 moe_shared_intermediate_size=0 moe_routed_input_dim=8 moe_bias_update_rate=0.1
        learning_rate_expert=0.1""",
    "--layers_config ff --slw_warmup_iters 1 --slw_start 2 --slw_increment 1": """
        slw_warmup_iters=0.5 slw_start=4 slw_end=8 slw_increment=5 complete_slw no_scalable_softmax resformer
        num_signal_heads_diff=3 shrink_qk_da=1""",
    "--layers_config tAc": "tpa_rank=3 mla_kv_rank=8 cca_seq_kernel_size=2",
    "--layers_config n": "nsa_topk=2 nsa_block_size=4 nsa_window_size=5",
    "--layers_config s": "dsa_topk=2 dsa_q_lora_rank=4 num_attention_heads_indexer=3 head_dim_indexer=4",
    "--layers_config g --learning_rate_scalar 0.1": """
        no_gate_gdn gate_type=headwise gate_type=kimi gate_act=sigmoid zero_centered_gate no_gate_before_norm
        legacy_gate token_shift_gdn no_token_conv1d_gdn rope_gdn=srope head_dim_gdn=16 n_heads_gdn=2 n_kv_heads_gdn=2
        shrink_qk_gdn=1 no_scalar_proj_as_hidden_matrix""",
    "--layers_config k": "kda_allow_neg_eigval kda_num_v_heads=8",
    "--layers_config M": """
        mamba_mimo_dim=3 mamba_ngroups=2 mamba_d_state=4 mamba_headdim=4 no_mamba3_rope mamba3_remove_BC_bias
        no_mamba3_is_id_rms no_mamba3_remove_conv no_mamba3_is_A_dd no_mamba3_add_trapezoid mamba3_postgate_norm
        mamba3_derf""",
    "--layers_config 2": "mamba3_remove_conv",
    "--layers_config w --optim ademamix": "adam_beta3=0.5 alpha_ademamix=1 alpha_normalize",
    "--layers_config w --optim adamh": "base_width=64",
    "--layers_config w --second_order_interval 2": "second_order_optim=snoo",
    "--layers_config w --second_order_optim snoo --second_order_interval 2": """
        second_order_lr=1 second_order_momentum=0 second_order_interval=3""",
    "--layers_config w --use_uscaling": """
        uscaling_tau=0.5 uscaling_mult_embed=2 uscaling_mult_scalar=2 uscaling_mult_head=2""",
    "--layers_config w --moe --use_completed_p --weight_decay 1 --base_width 32 --base_depth 2 --base_batch_size 128 "
    "--base_dataset_size 256 --base_routed_experts 1 --completed_p_experts_scaling sqrt": """
        completed_p_alpha=1 no_completed_p_wd_other completed_p_beta_scaling completed_p_experts_scaling=linear
        base_batch_size=64 base_dataset_size=128 base_width=8 base_depth=4 base_routed_experts=4""",
    "--layers_config ww --layers_mlp_config dm --use_completed_p --moe_routed_input_dim 8 --intermediate_size 24": """
        base_expert_width=4 base_shared_width=4 base_latent_width=4 base_mlp_width=4""",
}
ROWS = [(setup, f"--{change}") for setup, changes in CHANGES.items() for change in changes.split()]
# These leave the result alone, or name a file or a folder. Each has a test in test_dragon_runs.py.
ELSEWHERE = """
    resume_from load_arg_from_config load_optim load_sched start_from_dir run_name log_dir val_iterations inspect_every
    device_batch_size fused_loss_computation activation_checkpointing parallel kernels compile compile_dynamic
    dataset_type input_bin input_val_bin val_loss_every save_every log_wandb wandb_project wandb_name coord_check
    coord_check_sweep_dir coord_check_steps coord_check_verdict"""


def name_of(flag):
    return re.sub(r"^--(no_)?|=.*", "", flag)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, text_file):
    @functools.cache
    def run(flags):
        out = tmp_path_factory.mktemp("flag")
        train(f"{SHORT} --data {text_file} --steps 4 --batch_size 4 --val_every 0 --out_dir {out} {flags}")
        return curve(out), weights(out)

    return run


def test_the_table_leaves_out_no_flag():
    shared = {f.name for cls in (RunFlags, TextFlags) for f in fields(cls)}
    covered = {name_of(flag) for _, flag in ROWS} | set(ELSEWHERE.split())
    assert {*dragon.FLAGS, *dragon.Config.ALIASES} - shared - covered == set()


@pytest.mark.parametrize(("setup", "flag"), ROWS, ids=[flag[2:] for _, flag in ROWS])
def test_the_flag_changes_the_run(outcome, setup, flag, capsys):
    (losses, before), (other_losses, after) = outcome(setup), outcome(f"{setup} {flag}")
    assert f"--{name_of(flag)} has no effect" not in capsys.readouterr().err
    assert losses != other_losses or any(not torch.equal(before[name], after[name]) for name in before)


@functools.cache
def typed(flags):
    cfg = config(flags)
    return {name: value for name, value in cfg.values().items() if cfg.typed(name)}


def fingerprint(setup, flag=""):
    """All that the flags decide about a model and its updates."""
    cfg = dragon.Config(**typed(f"{SHORT} --vocab_size 32 --steps 4 {setup}") | typed(flag))
    model = dragon.build_model(cfg)
    model.set_step(1)
    with torch.no_grad():
        logits = model(tokens(1, 16))
    return cfg, (logits.tolist(), dragon.rules_of(model))


@pytest.mark.parametrize("letter", "wdTCvnsk2M")
def test_a_model_flag_acts_or_is_named_in_a_warning(letter, capsys):
    setup, silent = f"--layers_config {letter}", []
    plain = fingerprint(setup)[1]
    for flag in dict.fromkeys(flag for _, flag in ROWS if name_of(flag) in dragon.MODEL_FLAGS):
        try:
            cfg, changed = fingerprint(setup, flag)
        except UserError:
            continue
        dragon.warn_about_idle_flags(cfg)
        warned = f"--{name_of(flag)} has no effect" in capsys.readouterr().err
        as_default = name_of(flag) == "mamba3_remove_conv"  # one of its two values is each letter's default
        if warned == (changed != plain) and not as_default and flag != "--zero_centered_gamma":  # that needs decay
            silent.append(flag)
    assert silent == []


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--layers_config wz", "--layers_config must be made of"),
        ("--layers_config gr", "r must follow l or w"),
        ("--layers_config lrr", "r must follow l or w"),
        ("--head_dim 24", r"\(128\) must be a multiple of --head_dim \(24\)"),
        ("--n_kv_heads 3", "multiple of --n_kv_heads"),
        ("--layers_config d --n_kv_heads 1", "noise heads"),
        ("--layers_config v --num_signal_heads_diff 5", "whole number of signal heads"),
        ("--layers_config f --shrink_qk_da 16", "for RoPE"),
        ("--layers_config Tf --resformer --n_kv_heads 4", "--resformer cannot mix"),
        ("--n_heads_gdn 2 --head_dim_gdn 8", "must be equally wide"),
        ("--layers_config k --kda_num_v_heads 12", "--kda_num_v_heads"),
        ("--layers_config 3 --mamba_d_state 6", "--mamba_d_state"),
        ("--layers_config 2 --mamba_ngroups 3", "--mamba_ngroups"),
        ("--layers_mlp_config dm", "each of the 3 layers"),
        ("--layers_ve_config 010", "letter r cannot take"),
        ("--moe --layers_stem_config 100", "STEM needs a d"),
        ("--moe --moe_num_active_experts 3", "exceeds --moe_num_routed_experts"),
        ("--no_moe --layers_mlp_config dmd", "--moe is off"),
        ("--vwn --ddl_type ec", "--ddl_type and --vwn exclude each other"),
        ("--vwn --vwn_m 4", "may not exceed --vwn_n"),
        ("--tie_lm_head --reduce_lm_head 8", "exclude each other"),
        ("--use_uscaling --use_completed_p", "one parametrisation"),
        ("--use_uscaling --layer_norm_scaling", "unit-scale"),
        ("--use_uscaling --weight_decay 0.1", "1e-4 is usual"),
        ("--use_completed_p --cosnet", "standard parametrisation"),
        ("--use_completed_p --optim splus", "no scaling rules"),
        ("--use_completed_p --completed_p_beta_scaling --base_batch_size 8", "beta below 0"),
        ("--patch_level_training --intra_doc_masking", "span two documents"),
        ("--patch_level_training --layers_stem_config 100", "no one token"),
        ("--warmup_iters 40 --warmdown_iters 40", "exceed the 20 steps"),
        ("--slw_warmup_iters 100", "a fraction of the run"),
        ("--slw_warmup_iters 0.5 --complete_slw --slw_end 48", "multiple of --slw_end"),
        ("--d_model 0", "--d_model must be above 0"),
        ("--learning_rate -1", "--learning_rate must be 0 or more"),
        ("--adam_beta2 1", "below 1"),
        ("--intra_doc_masking --bos_id 999", "one of the 261 ids"),
        ("--dataset_type mg", "means Megatron shards"),
        ("--coord_check --coord_check_steps 0,1", "--coord_check_steps must list"),
        ("--resume_from nowhere", "nowhere holds no checkpoint"),
        ("--start_from_dir .", "holds no checkpoint"),
        ("--sequence_length 100000", "shorter than one window"),
        ("--d_model 1048576", "GB on a device with"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_exists(flags, reason, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=reason):
        train(f"--preset smoke --data {text_file} {flags}")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--d_model 768", dict(n_heads=12, head_dim=128, n_kv_heads=12, n_heads_gdn=12)),
        ("--d_model 192", dict(n_heads=6, head_dim=64)),
        ("--preset cpu --d_model 1024", dict(n_heads=64, head_dim=32)),
        ("--preset cpu --n_heads 2 --head_dim_gdn 16", dict(head_dim=128, n_heads_gdn=16, n_kv_heads_gdn=16)),
        ("--n_kv_heads 0 --n_heads_gdn 0 --base_width 0", dict(n_kv_heads=16, n_heads_gdn=16, base_width=256)),
        ("--steps 100 --warmdown_iters 95", dict(warmup_iters=5)),
        ("--steps 100 --warmup_iters 90", dict(warmdown_iters=10)),
        ("--use_uscaling", dict(init_std=1, learning_rate=0.25)),
        ("--use_uscaling --optim muon_modded", dict(learning_rate=0.012)),
        ("--optim adamh", dict(learning_rate=0.01, learning_rate_head=0.01, learning_rate_embed=1e-3, init_std=1 / 16)),
        ("--legacy_gate --geodesic_update", dict(gate_gdn=False, normalize_embeddings=True)),
    ],
)
def test_derived_defaults(flags, expected):
    cfg = config(flags)
    dragon.resolve(cfg)
    assert {name: getattr(cfg, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--n_heads 4 --head_dim 16 --expand_factor 7", "--expand_factor has no effect"),
        ("--swa_window_size 4096", "--swa_window_size 4096 hides no key"),
        ("--layers_config s --dsa_topk 64", "--dsa_topk 64 hides no key"),
        ("--second_order_optim snoo --second_order_interval 500", "--second_order_optim has no effect"),
        ("--geo_loss_coeff 1 --geo_loss_offset_iters 60", "--geo_loss_coeff has no effect"),
        ("--inspect_every 61", "--inspect_every has no effect"),
        ("--use_completed_p --weight_decay 1 --normalization_type seednorm --no_seednorm_wd", "--seednorm_wd has no"),
        ("--use_completed_p --base_mlp_width 8", "--base_mlp_width has no effect without --intermediate_size"),
    ],
)
def test_a_flag_that_other_values_leave_idle_is_named(flags, warning, capsys):
    cfg = config(f"--preset smoke {flags}")
    dragon.resolve(cfg)
    dragon.warn_about_idle_flags(cfg)
    (line,) = capsys.readouterr().err.splitlines()
    assert warning in line


def test_a_model_built_in_python_needs_the_token_that_starts_documents():
    with pytest.raises(UserError, match="needs --bos_id"):
        dragon.build_model(dragon.Config(preset="smoke", intra_doc_masking=True))
