# From the repository's root: conda env create -f environment.yml
#
# For an NVIDIA GPU, then add CuPy with pip: conda run -n perflab pip install --editable ".[cuda12]"  (or ".[cuda13]")
# Or add `cupy>=14` and `ml_dtypes` to the list below. Keep the pin on Python and the floor on Numba if you do,
# because conda otherwise moves Numba back to an older release to make room for CuPy.
name: perflab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - beautifulsoup4>=4.13
  - charset-normalizer>=3
  - cloudpickle>=3
  - filelock>=3.16
  - ipykernel>=6.17
  - ipython>=7.34
  - ipywidgets>=8.1
  - jinja2>=3
  - jupyter_client>=8
  - jupyterlab>=4.2
  - latex2mathml>=3.77
  - llvmlite>=0.45
  - nbclient>=0.10
  - nbconvert>=7.16.5
  - nbformat>=5.10
  - numba>=0.62
  - numpy>=2.0
  - pandas>=2.2
  - papermill>=2.6
  - platformdirs>=4
  - plotly>=6.3
  - psutil>=5.9
  - pyyaml>=6
  - rich>=13
  - scipy>=1.13
  - traitlets>=5
  - pip
  # This also brings the wheels of NVIDIA's compiler and disassembler.
  - pip:
      - --editable .
