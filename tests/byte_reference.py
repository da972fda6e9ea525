"""The byte model as its description reads, one byte and one pool at a time, sharing only weights with ours."""

import math

import torch
import torch.nn.functional as F


def mixer(module, rows):
    """The plain recurrence over all rows (L x D)."""
    gate, mixed, dt = module.in_proj(rows).split([module.inner, module.channels, module.heads], -1)
    mixed = F.silu(module.conv1d(F.pad(mixed.T, (module.conv1d.kernel_size[0] - 1, 0))).T)
    x, B, C = mixed.split([module.inner, module.d_state, module.d_state], -1)
    x, dt, state, ys = x.unflatten(1, (module.heads, -1)), F.softplus(dt + module.dt_bias), 0, []
    for t in range(len(rows)):
        state = (-dt[t] * module.A_log.exp()).exp()[:, None, None] * state + (dt[t, :, None] * x[t])[..., None] * B[t]
        ys.append((state @ C[t] + module.D[:, None] * x[t]).flatten())
    return module.out_proj(F.rms_norm(torch.stack(ys) * F.silu(gate), (module.inner,), module.norm.weight, 1e-5))


def readout(level, vectors):
    x = torch.stack([level.start, *vectors])
    for block in level.blocks:
        x = x + mixer(block.mixer, block.norm(x))
        x = x + block.feedforward(x)
    return level.readout_norm(x[-1])


def should_close(config, number, probability, length, earlier_lengths):
    least = config.min_pool[number]
    if number == 0:
        most = config.max_pool[0]
        probability += config.midpoint_weight * (1 - abs(2 * length - most - 1) / (most - 1))
        if sum(n < config.quota_length for n in earlier_lengths[1 - config.quota_window :]) >= config.quota_limit:
            least = config.quota_length
    return length == config.max_pool[number] or (length >= least and probability >= config.close_threshold)


def run(model, ids):
    """Logits (T x vocabulary) and closes (T x 3) for one row."""
    config, local = model.config, model.context
    embedded = local.bytes(ids) + local.positions(torch.arange(len(ids)) % config.position_period)
    context = embedded + local.conv(F.pad(embedded.T, (3, 0))).T
    context = context + local.feedforward(context)
    open_pools, vectors, lengths = ([[], [], []] for _ in range(3))
    latest = [readout(level, []) for level in model.levels]
    previous, control, logits, closes = latest[0], [0, 0, 0], [], torch.zeros(len(ids), 3, dtype=torch.bool)
    for t, item in enumerate(context):
        decoder = model.decoder
        hidden = F.gelu(
            decoder.down(F.gelu(decoder.up(decoder.norm(torch.cat([item, latest[0], previous, *latest[1:]])))))
        )
        logits.append(model.lm_head(hidden))
        previous = latest[0]
        for number, level in enumerate(model.levels):
            open_pools[number].append(item)
            pool = torch.stack(open_pools[number])
            probability = (level.close_head(item) + math.log(49) + control[number]).sigmoid().item()
            if not should_close(config, number, probability, len(pool), lengths[number]):
                break
            summary = torch.cat([level.weight_head(pool)[:, 0].softmax(0) @ pool, pool[0], pool[-1]])
            vector = level.pool_norm(level.pool_down(F.gelu(level.pool_up(summary))))
            vectors[number].append(vector + level.lengths.weight[len(pool)])
            lengths[number].append(len(pool))
            open_pools[number], closes[t, number] = [], True
            item = latest[number] = readout(level, vectors[number])
        actions = model.controller(hidden).view(3, 3).softmax(1)
        control = config.controller_gain * (actions[:, 1] - actions[:, 2])
    return torch.stack(logits), closes
