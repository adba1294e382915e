# The route without root:
#   conda env create -f environment.yml && conda activate tpload && launch/quickstart.sh
name: tpload
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake >=3.22
  - ninja
  - ccache
  - openmpi
  - nlohmann_json >=3.10
  - simdjson >=3.0
  - libhwy >=1.0
  - cli11 >=2.1
  - xxhash
  - zlib
  - libcurl >=7.86
  - pugixml
  - python >=3.10
  - pip
  - pytorch >=2.11
  - numpy
  - safetensors
  # For tests/run.sh.
  - gtest
  - gmock
