"""Lets a macro depend on a target of ours that its caller may not see."""

visibility("//toolchains/...")

def private_target_rule(label, provider):
    """Returns a rule that stands for `label`.

    A macro's dependencies must be visible where it is called, but a rule's own need only be
    visible here.

    Args:
      label: The target.
      provider: What to pass on of it, besides its runfiles.
    """

    def implementation(ctx):
        target = ctx.attr._target
        return [target[provider], DefaultInfo(runfiles = target[DefaultInfo].default_runfiles)]

    return rule(implementation = implementation, attrs = {"_target": attr.label(default = label)})
