from tests.support.workers import run_python


def test_tensorflow_comes_without_keras_and_jax_which_can_follow():
    code = """
        import sys
        print(*sorted({"jax", "keras", "tensorflow"} & set(sys.modules)))
        from tensorflow.keras import ops
        print(float(ops.sqrt(9.0)))
    """
    # The fork server has imported it after keep_tensorflow_alone.
    assert run_python(code, is_forked=True).split() == ["tensorflow", "3.0"]
