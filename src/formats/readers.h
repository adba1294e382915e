#pragma once

#include "formats/catalog.h"
#include "store/storage.h"

// One reader for each way of spreading a checkpoint over files. Each fills a catalog whose folder
// is set, and takes names within that folder.

namespace tpload {

inline constexpr const char* kDcpMetadata = ".metadata";
inline constexpr const char* kMegatronTracker = "latest_checkpointed_iteration.txt";
inline constexpr const char* kMegatronRankFile = "model_optim_rng.pt";

/// A pattern for find_series(), as in model-00001-of-00005.safetensors.
inline constexpr const char* kIndexedParts = "*-@-of-#.*";

/// The same, for the .metadata of each rank that saved without the others.
inline constexpr const char* kDcpRankMetadata = "__@.metadata";

/// For match_numbers(): the rank, from 1, the part and the number of parts.
inline constexpr const char* kSlicedSafetensors = "shard-#-model-#-of-#.safetensors";

/// A Hugging Face index, and the files of whole tensors that it names.
void read_indexed(Storage& storage, const std::string& index_name, Catalog& catalog);

/// The files of each tensor-parallel rank, in order; or of one, which then holds whole tensors.
void read_rank_files(Storage& storage, const std::vector<std::vector<std::string>>& names,
                     Catalog& catalog);

/// Files with names like kSlicedSafetensors.
void read_sliced_safetensors(Storage& storage, const std::vector<std::string>& names,
                             Catalog& catalog);

/// A folder that tpload saved.
void read_saved(Storage& storage, Catalog& catalog);

/// The step of a training run that Megatron's tracker file names.
void read_tracked_step(Storage& storage, Catalog& catalog);

/// The folder of one such step, from torch.distributed.checkpoint or from Megatron.
void read_training_step(Storage& storage, const std::string& path, Catalog& catalog);

bool is_megatron_rank_folder(const std::string& name);
std::vector<std::string> megatron_rank_folders(const Entry& folder);
void read_megatron(Storage& storage, const std::string& path,
                   const std::vector<std::string>& rank_folders, Catalog& catalog);

}  // namespace tpload
