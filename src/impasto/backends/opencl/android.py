INSTALL=""
def is_android(): return False
