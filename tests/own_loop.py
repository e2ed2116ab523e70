def own_loop():
    pass
