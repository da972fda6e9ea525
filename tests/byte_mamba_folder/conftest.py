from byte_designs import each_design, ids, light, model  # noqa: F401
