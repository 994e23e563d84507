"""Lion and LAMB in plain torch, from their formulas. They compute in the parameter's dtype."""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, maximize=False):
        sign = -1 if maximize else 1
        super().__init__(params, {"lr": lr, "betas": betas, "decay": weight_decay, "sign": sign})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                g, m = group["sign"] * p.grad, self.state[p].get("exp_avg", 0)
                p -= group["lr"] * (group["decay"] * p + (beta1 * m + (1 - beta1) * g).sign())
                self.state[p]["exp_avg"] = beta2 * m + (1 - beta2) * g


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, **options):
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        defaults |= {"bias_correction": True, "eps_inside_sqrt": False, "maximize": False}
        super().__init__(params, defaults | {"min_coeff": 0.01, "max_coeff": 10.0} | options)
        self.steps, self.ratios = 0, []

    @torch.no_grad()
    def step(self):
        self.steps, self.ratios = self.steps + 1, []
        for group in self.param_groups:
            (beta1, beta2), eps, lr = group["betas"], group["eps"], group["lr"]
            if group["bias_correction"]:
                lr *= (1 - beta2**self.steps) ** 0.5 / (1 - beta1**self.steps)
            for p in group["params"]:
                g, state = -p.grad if group["maximize"] else p.grad, self.state[p]
                m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
                v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
                u = m / ((v + eps).sqrt() if group["eps_inside_sqrt"] else v.sqrt() + eps)
                u += group["weight_decay"] * p
                ratio = 1.0
                if p.any() and u.any():
                    ratio = (
                        (p.norm() / u.norm()).clamp(group["min_coeff"], group["max_coeff"]).item()
                    )
                self.ratios.append(ratio)
                p -= lr * ratio * u


BY_NAME = {
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
    "Adagrad": torch.optim.Adagrad,
    "Lion": Lion,
    "Lamb": Lamb,
}
