"""The GPU back end. Only `device` touches a driver, and nothing imports CuPy until a GPU is used."""
